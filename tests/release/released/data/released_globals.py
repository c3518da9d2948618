import random


def draw(sample):
    return {**sample, "draw": random.random()}
