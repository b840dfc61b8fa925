"""What a converted model's own `save_pretrained` does. It keeps that method's habits."""

import os
from typing import Any

from accelerate.utils import convert_file_size_to_int

from needlefish._files import staging
from needlefish._saving import save
from needlefish._transformers.modules import has_adapters

# Each of these options may have only these values, since ours is the only way to store codes.
_FIXED = {
    "state_dict": (None,),
    "push_to_hub": (False,),
    "variant": (None,),
    "safe_serialization": (True, None),
    "save_original_format": (True,),
    "distributed_checkpoint": (False,),
}


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    **options: Any,
) -> None:
    """Replaces any checkpoint in the folder, and leaves other files to those who write them."""
    if has_adapters(model):  # Transformers then writes the adapter alone.
        type(model).save_pretrained(model, save_directory, is_main_process, **options)
        return
    for name, allowed in _FIXED.items():
        if name in options and not any(options[name] is value for value in allowed):
            raise ValueError(f"{name} must be {allowed[0]} for a model with quantised layers")
    shard_bytes = convert_file_size_to_int(options.get("max_shard_size") or "4GiB")
    if is_main_process:
        check, format = staging.check_is_folder, options.get("format")
        save.save(model, save_directory, check, format, shard_bytes, extras=None)
