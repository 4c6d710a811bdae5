"""What is known of AMD's models and architectures without asking a tool."""

# For a node that has no amd-smi, and whose driver shows no product name. The keys are PCI device ids.
_INSTINCT = {
    0x738C: "MI100",
    0x7408: "MI250X",
    0x740C: "MI250",
    0x740F: "MI210",
    0x74A0: "MI300A",
    0x74A1: "MI300X",
    0x74A2: "MI308X",
    0x74A5: "MI325X",
    0x74B5: "MI300X VF",
    0x75A0: "MI350X",
    0x75A3: "MI355X",
}
INSTINCT_ID_PREFIXES = ("0x738", "0x740", "0x7410", "0x74a", "0x74b", "0x75a", "0x75b")
# The graphics of desktop and laptop CPUs. No property in sysfs tells them from the APUs that are made to compute,
# such as Strix Halo (gfx1151) and the MI300A (gfx942).
_DISPLAY_GRAPHICS = frozenset(
    ("gfx700", "gfx801", "gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037")
) | {"gfx1103", "gfx1150", "gfx1152", "gfx1153"}
_FIRST_RDNA = 100000


def gfx_name(version: int) -> str:
    """Returns the name of a gfx target, such as gfx90a for 90010."""
    return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"


def is_display_graphics(gfx_version: int) -> bool:
    return gfx_name(gfx_version) in _DISPLAY_GRAPHICS


def units_per_group(gfx_version: int) -> int:
    """Returns how many adjacent compute units a mask must switch together. From gfx10 on they work in pairs."""
    return 2 if gfx_version >= _FIRST_RDNA else 1


def fallback_name(device_id: int, gfx_version: int) -> str:
    if device_id in _INSTINCT:
        return f"AMD Instinct {_INSTINCT[device_id]}"
    return f"AMD {gfx_name(gfx_version)} {device_id:04x}"
