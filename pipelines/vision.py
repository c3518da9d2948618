"""The function that vision.yaml names."""


def placeholders(sample, count):
    """Keep `count` places among the tokens for the image's patches."""
    messages = [
        {**each, "content": each["content"].replace("<image>", "<|image|>" * count)}
        for each in sample["messages"]
    ]
    return {**sample, "messages": messages}
