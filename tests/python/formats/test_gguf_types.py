"""Each type of GGUF decodes to the values of the gguf package, bit for bit."""

import gguf
import pytest
import torch

import needlefish as nf
from gguf_files import GgufFile, Type, dequantized
from needlefish._core.library import ops
from needlefish._core.slicing import interleave
from needlefish._files.header import LoadedHeader
from needlefish._files.settings import Settings
from needlefish._formats.common.stored import StoredLayer
from needlefish._formats.gguf import COLUMNS, Gguf

pytestmark = pytest.mark.usefixtures("_one_thread")

# Each type's scheme, and where in a block it has float16 factors.
TYPES = {
    "Q4_0": ("w4a16-g32", [0]),
    "Q4_1": ("w4a16-g32-min", [0, 2]),
    "Q5_0": ("w5a16-g32", [0]),
    "Q5_1": ("w5a16-g32-min", [0, 2]),
    "Q8_0": ("w8a16-g32", [0]),
    "Q2_K": ("w2a16-g16-min-k4", [80, 82]),
    "Q3_K": ("w3a16-g16-k8", [108]),
    "Q4_K": ("w4a16-g32-min-k8", [0, 2]),
    "Q5_K": ("w5a16-g32-min-k8", [0, 2]),
    "Q6_K": ("w6a16-g16-k8", [208]),
    "IQ4_NL": ("wiq4a16-g32", [0]),
    "IQ4_XS": ("wiq4a16-g32-k8", [0]),
    "MXFP4": ("mxfp4", []),
}
N, K = 35, 768


def random_blocks(kind):
    """Any bits, but for finite factors. Some of those are zero, subnormal or the largest."""
    values, nbytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = torch.randint(256, (N * K // values, nbytes), dtype=torch.uint8)
    for offset in TYPES[kind][1]:
        factors = torch.randn(len(blocks), 1).half()
        factors[:5, 0] = torch.tensor([0, -0.0, 2**-24, -(2**-20), 65504])[torch.randperm(5)]
        blocks[:, offset : offset + 2] = factors.view(torch.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = torch.randint(100, 150, (len(blocks),))
    return blocks.view(N, -1)


def decode(kind, blocks, columns=None):
    values, nbytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    shape = (len(blocks), blocks.shape[1] // nbytes * values)
    headers = {"weight": LoadedHeader("w.weight", "file", "file", kind, shape, blocks)}
    if columns is not None:
        headers[COLUMNS] = LoadedHeader("w.columns", "file", "file", "I64", shape[1:], columns)
    layer = StoredLayer("w", shape, headers)
    Gguf(Settings({}, "file")).read(layer)
    weight = layer.decode(pytest.fail)
    assert (weight.scheme, weight.scales.dtype) == (str(layer.scheme), layer.scale_type)
    return weight


def test_what_llama_quantize_wrote():
    kinds = set()
    for name, (data, kind) in GgufFile.read("types").tensors.items():
        if kind.name in TYPES:
            weight = decode(kind.name, torch.from_numpy(data))
            assert weight.scheme == TYPES[kind.name][0]
            assert torch.equal(weight.dequantize(), dequantized(data, kind)), name
            kinds.add(kind.name)
    assert kinds == TYPES.keys()


@pytest.mark.parametrize("kind", TYPES)
def test_any_bits_are_packed_from_their_blocks(kind, device):
    blocks = random_blocks(kind)
    expected = dequantized(blocks.numpy(), Type[kind])
    weight = decode(kind, blocks)
    packed = nf.pack(weight, device)
    assert weight._stored_codes is not None  # They were never held a byte each.
    assert torch.equal(packed.unpack().dequantize(), expected)
    assert torch.equal(weight.dequantize(), expected)


@pytest.mark.parametrize("kind", TYPES)
def test_cuts_and_joins_may_fall_inside_a_block(kind):
    blocks = random_blocks(kind)
    expected = dequantized(blocks.numpy(), Type[kind])
    cuts = [(256, 768), (32, 96), (224, 544)] + ([] if kind == "MXFP4" else [(7, 601)])
    for start, stop in cuts:
        cut = decode(kind, blocks)[3::2, start:stop]
        assert torch.equal(cut.dequantize(), expected[3::2, start:stop])
    joined = interleave(decode(kind, blocks), decode(kind, blocks.flip(0)))
    assert joined._stored_codes is not None
    assert torch.equal(joined.dequantize()[1::2], expected.flip(0))


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "Q5_0"])
def test_heads_of_columns_move_with_their_scales(kind):
    blocks, columns = random_blocks(kind), torch.arange(K).view(2, 3, 128).transpose(0, 1).flatten()
    expected = dequantized(blocks.numpy(), Type[kind])[:, columns]
    assert torch.equal(decode(kind, blocks, columns).dequantize(), expected)
    with pytest.raises(ValueError, match="its heads must be whole groups"):
        decode(kind, blocks, torch.arange(K).view(2, -1, 8).transpose(0, 1).flatten())


@pytest.mark.parametrize("kind", ["Q4_1", "Q4_K"])
@pytest.mark.parametrize("offset", [0, 2])
def test_a_factor_that_is_not_finite_is_blamed_on_its_tensor(kind, offset):
    blocks = random_blocks(kind)
    blocks[4, offset : offset + 2] = torch.tensor([torch.nan]).half().view(torch.uint8)
    with pytest.raises(ValueError, match=r"file: w\.weight: .* finite.* row 4"):
        decode(kind, blocks)


def test_the_operator_reads_nothing_beyond_its_blocks():
    blocks = random_blocks("Q4_K")
    with pytest.raises(ValueError, match=f"must take {blocks.numel() * 2} bytes"):
        ops._decode_gguf_scales("Q4_K", 2 * N, K, blocks)
    with pytest.raises(ValueError, match="multiple of 256, got 32"):
        ops._decode_gguf_scales("Q4_K", N, 32, blocks)
    with pytest.raises(ValueError, match="no scheme holds"):
        ops._decode_gguf_scales("IQ1_S", N, K, blocks)
