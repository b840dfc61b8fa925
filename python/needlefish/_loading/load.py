"""Streams a planned checkpoint into its model."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from needlefish._core.packed_weight import PackedWeight, as_parameter, pack, pack_tall
from needlefish._core.scheme import Scheme
from needlefish._core.transfers import copy_to
from needlefish._files.errors import first_of, located
from needlefish._files.header import Header, Read
from needlefish._files.mapped import mapping_reader
from needlefish._files.source import CONFIG, GENERATION_CONFIG, Folder
from needlefish._files.tensors import tensor_reader
from needlefish._formats.common.stored import StoredLayer
from needlefish._loading.diffusers_models import DiffusersSkeleton
from needlefish._loading.divisors import divide_outputs
from needlefish._loading.kept import keep
from needlefish._loading.parallel import WHOLE, Cut, Sharding, join_group
from needlefish._loading.plan import Plan
from needlefish._loading.planned import PlannedWeight
from needlefish._loading.quantizer import LoadingConfig
from needlefish._loading.request import checked_device, make_plan
from needlefish._loading.schemes import SchemeRules
from needlefish._loading.skeleton import ModelOptions
from needlefish._models import own_save
from needlefish._models.convert import quantize_
from needlefish._models.float_experts import DOWN, STACKS, become_experts
from needlefish._models.float_layers import accept_portable_heads, accept_portable_state, is_conv1d
from needlefish._models.squared_relu import SquaredRelus
from needlefish._transformers.quantizer import Deferred, remove_quantizer

_C_LIBRARY = ctypes.CDLL(None)
_INFERRED_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def _trimming(make: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    tensor = make(*arguments)
    if tensor.is_cpu:  # Temporaries leave holes between the weights, which malloc would keep.
        _C_LIBRARY.malloc_trim(0)
    return tensor


class _Stream:
    """A state dict whose tensors are read, cut and packed when Transformers reaches them."""

    def __init__(self, plan: Plan, read: Read, cuts: Mapping[str, Cut]) -> None:
        self.state: dict[str, Deferred] = {}
        self.packed_bytes: dict[str, int] = {}  # By key.
        self.shapes: dict[str, tuple[int, ...]] = {}  # By key, for what is packed or cut.
        self.cut_keys: set[str] = set()  # The keys in `cuts` that are cut as they are read.
        self._read, self._cuts, self._dtype = read, cuts, plan.dtype

        floats = cuts.keys() - plan.weights.keys()
        cut_names = {plan.stored_name(key): key for key in floats}
        for name, header in plan.plain.items():
            self._add(name, cut_names.get(name, ""), partial(self._plain, header))
        for key, stored in plan.dequantized.items():
            is_transposed = is_conv1d(plan.skeleton.model.get_submodule(key.rpartition(".")[0]))
            self._add(key, key, partial(self._dequantized, stored, is_transposed))
        for key, weight in plan.weights.items():
            if not weight.experts:
                continue
            if weight.form:  # A stack takes the name that it has in `Experts`.
                name = packed_key = f"{weight.module_path}.{STACKS[weight.name]}"
            else:
                name = plan.skeleton.conversions.weight_name(weight.description.path)
                packed_key = key
            self._add(name, key, partial(self._packed, weight))
            whole, count = (weight.outline.n, weight.outline.k), weight.description.experts
            shape = cuts[key].shape(whole) if key in cuts else whole
            self.shapes[packed_key] = (count, *shape) if count else shape
            self.packed_bytes[packed_key] = weight.description.nbytes
        for key in self.cut_keys & floats:
            self.shapes[key] = cuts[key].shape(plan.skeleton.tensors[key].shape)

    def _add(self, name: str, key: str, make: Callable[..., torch.Tensor]) -> None:
        if key in self._cuts:
            self.cut_keys.add(key)
        cut = self._cuts.get(key, WHOLE)
        self.state[name] = Deferred(partial(_trimming, make, cut))

    def _plain(self, header: Header, cut: Cut, device: Any, dtype: torch.dtype) -> torch.Tensor:
        # What is read has any alignment, and the bits of a BLAS product depend on that.
        return copy_to(cut(header.load(self._read)), device, dtype)

    def _dequantized(
        self, stored: StoredLayer, is_transposed: bool, cut: Cut, device: Any, dtype: torch.dtype
    ) -> torch.Tensor:
        weight = stored.decode(self._read).dequantize(dtype)
        return cut(weight.T.contiguous() if is_transposed else weight).to(device)

    def _packed(self, weight: PlannedWeight, cut: Cut, device: Any, _: torch.dtype) -> PackedWeight:
        arrays = next(weight.layers).arrays
        place = weight.description.path if weight.form else arrays.get("scales", arrays["codes"])
        if (tall := weight.read_tall(self._read)) is not None:
            count = len(weight.experts)
            with located(place):
                share = cut.of_each(tall, count)
                return as_parameter(pack_tall(share, count, torch.device(device), self._dtype))
        experts = weight.read(self._read)
        with located(place):
            shares = [cut(each) for each in experts]
            return as_parameter(pack(shares if weight.form else shares[0], device, self._dtype))


def load(
    open_source: Callable[[], Folder],
    rules: SchemeRules,
    options: ModelOptions,
    *,
    device: Any,
    dtype: torch.dtype | None,
    device_map: Any,
    max_memory: Mapping[int | str, int | str] | None,
    tp_plan: str | None,
) -> tuple[PreTrainedModel, list[str]]:
    """Returns the model, and what to warn of."""
    if tp_plan is not None:
        if tp_plan != "auto":
            raise ValueError(f"tp_plan must be 'auto' or None, got {tp_plan!r}")
        if device_map is not None:
            raise ValueError(f"tp_plan needs one device a rank, got the device_map {device_map!r}")
        device = join_group(checked_device("cpu" if device is None else device))
    device_map, gpu = _placement(device, device_map, max_memory)
    source = open_source()
    plan = make_plan(source, gpu, dtype, rules, options, download=True)
    if problems := plan.problems:
        raise ValueError(first_of(problems))
    if isinstance(plan.skeleton, DiffusersSkeleton):
        if tp_plan or not isinstance(device_map, dict) or set(device_map) != {""}:
            raise ValueError("a model of diffusers takes one device, got a device_map or tp_plan")
        return _load_diffusers_model(plan, source, device_map[""])
    if isinstance(device_map, dict):
        _check_covered(plan, device_map)
    if tp_plan and plan.divisors:
        raise ValueError(f"tp_plan cannot cut {next(iter(plan.divisors.values()))}")
    sharding = Sharding(plan) if tp_plan and torch.distributed.get_world_size() > 1 else None

    with tensor_reader(source) as read:
        stream = _Stream(plan, mapping_reader(source, read), sharding.cuts if sharding else {})
        model, report = type(plan.skeleton.model).from_pretrained(
            None,
            config=plan.skeleton.config,
            state_dict=stream.state,
            dtype=plan.dtype,
            device_map=device_map,
            max_memory=None if max_memory is None else dict(max_memory),
            # A float model needs it too, as it makes Transformers read one tensor at a time.
            quantization_config=LoadingConfig(
                stream.packed_bytes, stream.shapes, plan.tied_embeddings
            ),
            generation_config=options.generation_config or _generation_config(source),
            output_loading_info=True,
        )
        _keep_unapplied(model, plan, read)
        for path, header in plan.divisors.items():
            divide_outputs(model, path, header.load(read))
        if not sharding:  # A rank's share cannot be saved.
            keep(model, plan.unused, source, read)
    # Transformers has given these random values.
    if missing := set(report["missing_keys"]).difference(plan.new_keys):
        raise ValueError(f"{source.name}: {first_of(sorted(missing))}: is missing")

    model.name_or_path = model.config.name_or_path = source.name
    _finish_layers(model, plan)
    own_save.guard(model)
    if sharding:
        sharding.apply(model, stream.cut_keys)
        vars(model)["save_pretrained"] = own_save.OwnSave(model)  # It refuses a float share too.
    elif not plan.weights:
        remove_quantizer(model)
    return model, plan.notes + (sharding.notes if sharding else []) + _surprises(plan)


def _load_diffusers_model(plan: Plan, source: Folder, device: Any) -> tuple[Any, list[str]]:
    assert isinstance(plan.skeleton, DiffusersSkeleton)
    with tensor_reader(source) as read:
        model = plan.skeleton.fill(_Stream(plan, mapping_reader(source, read), {}).state, device)
        _keep_unapplied(model, plan, read)
        keep(model, plan.unused, source, read)
    _finish_layers(model, plan)
    own_save.guard(model)
    return model, plan.notes + _surprises(plan)


def _finish_layers(model: PreTrainedModel, plan: Plan) -> None:
    """Quantises what exists only once loaded, and finishes experts and squared ReLUs."""
    late: dict[Scheme, set[str]] = defaultdict(set)
    squaring = []
    for weight in plan.weights.values():
        module = model.get_submodule(weight.module_path)
        if not weight.experts:
            late[weight.outline.scheme].add(weight.module_path)
        elif weight.form and weight.name != DOWN:
            gate_up, down = (getattr(module, STACKS[name]) for name in weight.form.stacks)
            become_experts(module, weight.form, gate_up, down)
        elif weight.outline.scheme.has_squared_relu:
            squaring.append(weight.module_path)
    for key in plan.dequantized:
        if plan.skeleton.linear_layer(key):
            accept_portable_state(model.get_submodule(key.removesuffix(".weight")))
    accept_portable_heads(model)
    for scheme, paths in late.items():
        quantize_(model, str(scheme), lambda path, _, paths=paths: path in paths)  # type: ignore[misc]
    if squaring:
        squared_relus = SquaredRelus(model)
        for path in squaring:
            squared_relus.remove(path)


def _placement(device: Any, device_map: Any, max_memory: Any) -> tuple[Any, bool]:
    """Returns the map for Transformers, and whether it may use a GPU."""
    if device is not None and device_map is not None:
        raise ValueError(f"give a device or a device_map, got {device!r} and {device_map!r}")
    if isinstance(device_map, str) and device_map in _INFERRED_MAPS:
        allows_gpu = max_memory is None or any(isinstance(key, int) for key in max_memory)
        return device_map, allows_gpu and torch.cuda.is_available()
    if max_memory is not None:
        raise ValueError(f"max_memory needs a device_map in {_INFERRED_MAPS}, got {device_map!r}")
    if not isinstance(device_map, Mapping):
        device_map = {"": next(each for each in (device, device_map, "cpu") if each is not None)}
    devices = {path: checked_device(each) for path, each in device_map.items()}
    for path, each in devices.items():
        if each.type == "cuda":
            torch.cuda.get_device_properties(each)  # Says what is missing, before any download.
            if each.index is None:
                devices[path] = torch.device("cuda", torch.cuda.current_device())
    return devices, any(each.type == "cuda" for each in devices.values())


def _check_covered(plan: Plan, device_map: dict[str, Any]) -> None:
    for key in plan.skeleton.tensors:
        if not any(path in ("", key) or key.startswith(f"{path}.") for path in device_map):
            raise ValueError(f"device_map must place every tensor, got no device for {key}")


def _generation_config(source: Folder) -> GenerationConfig:
    make: Callable[..., GenerationConfig]
    file, make = GENERATION_CONFIG, GenerationConfig.from_dict
    if source.read_json(file) is None:  # Older checkpoints have these settings in their config.
        file, make = CONFIG, GenerationConfig.from_model_config
    values = source.read_json(file) or {}
    try:
        config: GenerationConfig = make(values)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source.place(file)}: {error}") from error
    return config


def _surprises(plan: Plan) -> list[str]:
    """How the data that was decoded disagreed with the config."""
    places: dict[str, list[str]] = defaultdict(list)
    for layer in chain(*(each.layers for each in plan.weights.values()), plan.dequantized.values()):
        if layer.surprise:
            place = layer.arrays.get("zero_points", layer.arrays["codes"])
            places[layer.surprise].append(str(place))
    return [f"{first_of(each)}: {surprise}" for surprise, each in places.items()]


def _keep_unapplied(model: PreTrainedModel, plan: Plan, read: Read) -> None:
    for weight in plan.weights.values():
        if any(layer.unapplied for layer in weight.layers):
            tensors = weight.read_unapplied(read)
            kept = vars(model.get_submodule(weight.module_path)).setdefault("_unapplied", {})
            kept.update({weight.name: tensors} if weight.form else tensors[0][0])
