"""Stages that take turns among several inputs."""
