"""Finds a checkpoint's quantisation settings, which may be in several files."""

from typing import Any

from needlefish._files.settings import Settings
from needlefish._files.source import CONFIG, Folder

SETTINGS_KEYS = ("quantization_config", "compression_config")
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


def find_settings(source: Folder, config: dict[str, Any]) -> Settings | None:
    """Returns None for a float checkpoint."""
    outer = Settings(config, source.place(CONFIG))
    if isinstance(mlx := config.get("quantization"), dict) and {"bits", "group_size"} <= mlx.keys():
        # MLX names no method. It heeds no other settings, which may be those of its own source.
        of_model = {key: config.get(key) for key in ("model_type", "rope_traditional")}
        return Settings(mlx | of_model | {"quant_method": "mlx"}, f"{outer.place}: quantization")
    found = [
        settings
        for section in (outer, outer.section("text_config"))
        for key in SETTINGS_KEYS
        if section and (settings := section.section(key))
    ]
    for file in SETTINGS_FILES:
        if values := source.read_json(file):
            found.append(Settings(values, source.place(file)))
    return Settings(found[0].values, found[0].place, found[1:]) if found else None
