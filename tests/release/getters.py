"""A user's own getters. The stored DataBlock learners pickle them by name, so they may not move."""


def image_of(item):
    return item["image"] if isinstance(item, dict) else item


def boxes_of(item):
    return item["boxes"]


def names_of(item):
    return item["names"]
