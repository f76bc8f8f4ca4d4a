"""From rows or columns of values to serialized Examples."""
