"""The page is built as a tree, so no text can become markup."""

from xml.etree.ElementTree import Element

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """Build an element, skipping None. In an attribute's name `_` means `-`, and a last `_` is dropped."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(
            key.rstrip("_").replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value)
        )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
