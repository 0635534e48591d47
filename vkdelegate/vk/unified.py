"""Whether the host and a device share their memory."""

from __future__ import annotations

from collections.abc import Sequence

from vkdelegate.vk.api import vk


def is_unified(kind: str, types: Sequence[tuple[int, int, int]], cached: bool = False) -> bool:
    """Whether the host can map the device's main heap, and if asked, cache it too.

    `types` are flags, a heap and its size. A card may be mapped as well, but across a bus.
    """
    local = [each for each in types if each[0] & vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT]
    _, main, _ = max(local, key=lambda each: each[2])
    wanted = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT * cached
    is_mappable = any(heap == main and flags & wanted == wanted for flags, heap, _ in local)
    return is_mappable and kind in ("integrated", "software")
