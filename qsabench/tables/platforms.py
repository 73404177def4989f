"""The name under which a table files a device."""

import re

# Variants of one chip share a table. Nothing else does.
_VARIANTS = {
    "nvidia_h100": ("pcie", "sxm5", "80gb_hbm3", "nvl"),
    "nvidia_h200": ("nvl", "141gb_hbm3e"),
    "nvidia_a100": ("sxm4_80gb", "sxm4_40gb", "pcie_80gb", "pcie_40gb", "80gb_pcie"),
    "tesla_v100": ("sxm2_32gb", "sxm2_16gb", "pcie_32gb", "pcie_16gb"),
    "amd_instinct_mi300x": ("hf",),
}
_ALIASES = {f"{chip}_{variant}": chip for chip, variants in _VARIANTS.items() for variant in variants}
_SEPARATOR = re.compile(r"[ /-]")


def variant_name(device_name: str) -> str:
    """The name before aliases: "NVIDIA H100 PCIe" gives `nvidia_h100_pcie`."""
    return _SEPARATOR.sub("_", device_name.strip().lower())


def platform_name(device_name: str) -> str:
    """A device such as "NVIDIA H100 PCIe" gives `nvidia_h100`. A platform's name gives itself."""
    name = variant_name(device_name)
    return _ALIASES.get(name, name)
