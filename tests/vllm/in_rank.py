"""What tests do inside vLLM's processes. `load` leaves a model there for the other functions."""

import os
from datetime import timedelta
from functools import partial
from types import MethodType, SimpleNamespace
from unittest.mock import Mock, patch

import torch
from safetensors.torch import load_file
from vllm import LLM, EngineArgs, SamplingParams, distributed
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.model_manager import create_lora_manager
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model, get_model_loader, reload
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

import needlefish as nf
from needlefish._vllm._packed import PackedStore
from needlefish._vllm._warmup import KernelWarmup

OPTIONS = {
    "quantization": "needlefish",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 32,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**22,
    "worker_cls": "interpreted_worker.InterpretedWorker",
    "kernel_config": {"enable_jit_warmup": False},
}
GPU_OPTIONS = {
    "quantization": "needlefish",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**26,
    "gpu_memory_utilization": 0.02,  # With the cache's size given, this only checks what is free.
}

loaded = SimpleNamespace()


def join(rank, count, rendezvous):
    with set_current_vllm_config(None):
        distributed.init_distributed_environment(
            count, rank, f"file://{rendezvous}", rank, "gloo", timeout=timedelta(minutes=3)
        )


def configure(folder, **options):
    count = torch.distributed.get_world_size()
    arguments = EngineArgs(str(folder), tensor_parallel_size=count, **_options(options))
    try:
        return arguments.create_engine_config()
    except ValueError as error:  # Pydantic's cannot be sent to the test's process.
        raise ValueError(str(error)) from error


def load(folder, environment=(), **options):
    """Returns the name of each module's method."""
    nf.set_batch_invariant(False)
    with patch.dict(os.environ, environment):
        loaded.config = configure(folder, **options)
        _make_groups()
        with set_current_vllm_config(loaded.config):
            loaded.model = get_model(vllm_config=loaded.config)
    return {
        name: type(module.quant_method).__name__
        for name, module in loaded.model.named_modules()
        if hasattr(module, "quant_method")
    }


def refusal(folder, *args, **options):
    """As a result, so that a test sees that of every rank."""
    try:
        load(folder, *args, **options)
    except ValueError as error:
        return str(error)
    return None


def refusal_on_a_gpu(folder, *args):
    """Our linear layers are told of a GPU, but their weights stay on the CPU."""

    def store(name):
        made = PackedStore(name)
        made.device = torch.device("cuda")
        return made

    with patch.multiple(
        "needlefish._vllm._linear", PackedStore=store, pack=lambda q, _: nf.pack(q)
    ):
        return refusal(folder, *args)


def load_without_attention(folder):
    """DeepSeek's layers, whose sparse attention vLLM cannot build on the CPU."""
    attention = "vllm.model_executor.models.deepseek_v2.MultiHeadLatentAttentionWrapper"
    with patch(attention, torch.nn.Identity):
        load(folder)


def load_deepseek_v4(folder):
    """vLLM's CUDA build lacks the CPU operator that would reorder `wo_a`."""
    with (
        patch.object(torch.ops._C, "convert_weight_packed", torch.clone, create=True),
        patch("torch.cuda.Event"),
    ):
        return load(folder)


def load_with_doubled_gate(folder, **options):
    """The MLP scales its gate in place, as Falcon-H1's does."""
    with patch("vllm.model_executor.models.llama.LlamaMLP.forward", _doubling_forward):
        load(folder, **options)
    mlp = loaded.model.get_submodule("model.layers.0.mlp")
    mlp.forward = MethodType(_doubling_forward, mlp)


def _doubling_forward(mlp, x):
    y, _ = mlp.gate_up_proj(x)
    y[:, : y.shape[1] // 2] *= 2
    return mlp.down_proj(mlp.act_fn(y))[0]


def load_experts(folder, name, **arguments):
    """One layer, with options that no small model has. It becomes the model."""
    loaded.config = config = configure(folder)
    _make_groups()
    stored = load_file(folder / "model.safetensors")
    with set_current_vllm_config(config):
        loaded.model = FusedMoEFactory(quant_config=config.quant_config, prefix=name, **arguments)
        experts = loaded.model.routed_experts
        ours = [key for key in stored if key.startswith(name)]
        list(experts.load_weights((key.removeprefix(f"{name}."), stored[key]) for key in ours))
        experts.quant_method.process_weights_after_loading(experts)


def load_merged(folder, name, sizes, shards):
    """One layer, from the paths that `shards` gives ids to. It becomes the model's only one."""
    loaded.config = configure(folder)
    _make_groups()
    quantization = loaded.config.quant_config
    quantization.packed_modules_mapping = {name: list(shards)}
    stored = load_file(folder / "model.safetensors")
    with set_current_vllm_config(loaded.config):
        layer = MergedColumnParallelLinear(64, sizes, False, quant_config=quantization, prefix=name)
    loaded.model = torch.nn.ModuleDict({name: layer})
    stacked = {
        f"{path}.": (f"{name}.", shard) for path, shard in shards.items() if shard is not None
    }
    weights = [(key, tensor) for key, tensor in stored.items() if key.startswith(tuple(stacked))]
    mapper = WeightsMapper(orig_to_new_stacked=stacked)
    AutoWeightsLoader(loaded.model).load_weights(weights, mapper=mapper)
    layer.quant_method.process_weights_after_loading(layer)


def load_again(folder):
    """As a worker's reload_weights does."""
    config, model = loaded.config, loaded.model
    weights = get_model_loader(config.load_config).get_all_weights(
        configure(folder).model_config, model
    )
    with set_current_vllm_config(config):
        reload.initialize_layerwise_reload(model)
        model.load_weights(_overwritten_after_use(weights))
        reload.finalize_layerwise_reload(model, config.model_config)


def _overwritten_after_use(weights):
    """As by a sender that reuses its buffer. vLLM itself holds on to the float layers' tensors."""
    for name, tensor in weights:
        yield name, (sent := tensor.clone())
        if not sent.is_floating_point():
            sent.zero_()


def load_more(folder, name):
    loaded.model.load_weights([(name, load_file(folder / "model.safetensors")[name])])


@torch.no_grad()
def multiply(name, x):
    """The outputs of each part of a layer. x is whole, and so is a row-parallel layer's output."""
    layer = loaded.model.get_submodule(name)
    if isinstance(layer, ParallelLMHead):
        return [loaded.model.compute_logits(x)]
    if isinstance(layer, RowParallelLinear) and layer.input_is_parallel:
        x = x.chunk(layer.tp_size, dim=-1)[layer.tp_rank]
    y = layer(x)[0] if layer.return_bias else layer(x)
    is_gathered = getattr(layer, "gather_output", False)
    return (
        [y] if is_gathered or gate_of(name) else list(y.split(layer.output_partition_sizes, dim=-1))
    )


@torch.no_grad()
def forward(name, x):
    with set_forward_context(None, loaded.config, num_tokens=x.shape[-2]):
        return loaded.model.get_submodule(name)(x.clone())


@torch.no_grad()
def run_experts(name, x, weights, indices):
    """This rank's share, with the routing given."""
    return loaded.model.get_submodule(name).forward_modular(x, weights, indices)


def plain_weight(name):
    """Without the loader that the parameter carries, which may not be pickled."""
    return attribute(name, "weight").data


def recovered_weight(name):
    return get_and_maybe_dequant_weights(loaded.model.get_submodule(name))


def attribute(name, key):
    return getattr(loaded.model.get_submodule(name), key)


def gate_of(name):
    """The activation that a layer's epilogue has taken from its MLP."""
    return attribute(name, "quant_method").activation


def layers_with_lora():
    """Prepares the model for adapters, as a worker does after loading it."""
    with set_current_vllm_config(loaded.config):
        manager = create_lora_manager(
            loaded.model, 4, 32, 64, loaded.config.lora_config, loaded.config, torch.device("cpu")
        )
    return set(manager.modules)


def addresses(name):
    return [w._bytes.data_ptr() for w in attribute(name, "quant_method").store.weights]


def compile_key():
    return compute_env_and_config_hashes(loaded.config)[1]


def compiler_calls(has_warmup):
    """What has been asked of the compiler after packing, after loading, and after the warm-up."""
    compiler, registry = Mock(**{"wait.return_value": 1}), JitWarmupRegistry(None)
    kernels, stages = KernelWarmup(compiler), []
    start = partial(kernels.start, has_warmup)
    with registry.activate():
        for step in (partial(kernels.add, "layout"), start, start, registry.warmup):
            step()
            stages.append([name for name, *_ in compiler.method_calls])
    return stages[0], stages[2], stages[3]


def is_batch_invariant():
    return nf.is_batch_invariant()


def chosen_method(folder, **options):
    return type(configure(folder, dtype="float16", **options).quant_config).__name__


def generate(folder, prompts, tokens, environment=(), **options):
    """For each prompt, the greedy tokens and each one's log-probabilities, [tokens, vocabulary]."""
    distributed.destroy_model_parallel()  # The last engine may have had other groups.
    with patch.dict(os.environ, environment, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        llm = LLM(str(folder), max_logprobs=-1, **_options(options))
        results = _complete(llm, prompts, tokens)
        llm.llm_engine.engine_core.shutdown()
    return results


def generate_on_a_gpu(folder, batches, tokens, cache, **options):
    """Works as `generate` does on each batch, and also names the kernels that requests compiled."""
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "NEEDLEFISH_CACHE_DIR": str(cache)}
    with patch.dict(os.environ, environment):
        llm = LLM(str(folder), max_logprobs=-1, **(GPU_OPTIONS | options))
        before = set(cache.rglob("*"))
        results = [each for prompts in batches for each in _complete(llm, prompts, tokens)]
        llm.llm_engine.engine_core.shutdown()
    return results, before, set(cache.rglob("*")) - before


def _complete(llm, prompts, tokens):
    sampling = SamplingParams(
        temperature=0, max_tokens=tokens, logprobs=-1, detokenize=False, ignore_eos=True
    )
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [
        (
            list(output.token_ids),
            torch.tensor([[step[i].logprob for i in sorted(step)] for step in output.logprobs]),
        )
        for output in (result.outputs[0] for result in results)
    ]


def _make_groups():
    """They depend on the model."""
    with set_current_vllm_config(loaded.config):
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel(torch.distributed.get_world_size())


def _options(changes):
    # vLLM's own compiled operators are for CUDA. This gives their PyTorch forms.
    return OPTIONS | {"compilation_config": {"custom_ops": ["none"]}} | changes
