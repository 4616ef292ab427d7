"""Models on a device, with a chosen attention kernel, against the reference."""

from contextlib import contextmanager

import peft
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gradients import zoo
from tests.gradients.tracing.raw_trace import by_raw_trace
from tests.gradients.tracing.stand_ins import ATTENTION_OPERATORS, cuda_kernels
from truetune import backward_clipped
from truetune.gradients.verification.trial_modes import WithoutRandomness

FULL, HALF = 1e-4, 5e-2  # relative errors allowed in fp32 and in bf16
_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def moved(case, device):
    model, losses_of, batch = case
    return zoo.Case(model.to(device), losses_of, {k: v.to(device) for k, v in batch.items()})


def in_bf16(case, device):
    return case._replace(losses_of=torch.autocast(device.type, torch.bfloat16)(case.losses_of))


def without_a_mask(case):
    """Flash attention takes none."""

    def losses_of(model, batch):
        return case.losses_of(model, batch | {"attention_mask": None})

    return case._replace(losses_of=losses_of)


def with_dropout(case, rate=0.2):
    for module in case.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = rate
        for name in ("dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, rate)
    return case


def quantised_by_transformers(folder, device, checkpointing=False, **options):
    """A Llama loaded with a BitsAndBytesConfig and given adapters."""
    torch.manual_seed(0)
    # bitsandbytes' AVX-512 kernel is wrong for rows that are not a multiple of 64 wide.
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=zoo.WORDS, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    model = transformers.LlamaForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.BitsAndBytesConfig(**options),
        device_map={"": device},
    )
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    batch = {name: values.to(device) for name, values in zoo.sentences().items()}
    return zoo.Case(peft.get_peft_model(model, adapters).train(), zoo.next_word_losses, batch)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@contextmanager
def attention_by(kind, device):
    """Fails unless that kernel's backward operator really runs in here."""
    if kind == "math":
        with sdpa_kernel(SDPBackend.MATH):
            yield
        return
    if device.type == "cuda":
        _require_kernel(kind, device)
        # An example with no padding has no mask, and may then suit another kernel than its batch.
        choice = sdpa_kernel([_BACKENDS[kind], SDPBackend.MATH], set_priority=True)
    else:
        choice = cuda_kernels(kind)
    with choice, Operators() as operators:
        yield
    assert f"{ATTENTION_OPERATORS[kind]}_backward" in operators.names, f"{kind} attention never ran"


def _require_kernel(kind, device):
    heads = torch.ones(2, 2, 8, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    try:
        with sdpa_kernel(_BACKENDS[kind]):
            torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
    except RuntimeError as error:
        if "No available kernel" not in str(error) and "No viable backend" not in str(error):
            raise
        pytest.skip(f"This GPU has no {kind} attention.")


def assert_clips_as_the_plain_loop(case, tolerance=FULL, method="trace", gradients=None):
    """`method` matters: the reference would hide a rule that is missing or wrong."""
    gradients = zoo.example_gradients(*case) if gradients is None else gradients
    norms = gradients.norm(dim=1)
    max_norm = float(norms.median())
    case.model.zero_grad()
    result = backward_clipped(*case, max_norm)
    assert result.method == method, result.reason
    expected = zoo.clipped_sum(gradients, max_norm)
    _assert_close(zoo.flat_grad(case.model), expected, tolerance)
    torch.testing.assert_close(result.norms, norms, rtol=tolerance, atol=0)
    return result


def assert_exact_with_dropout(case, tolerance=FULL):
    """Dropout's masks differ between a batch and its examples, so no loop gives the same draw."""
    without = zoo.example_gradients(*case)
    case = with_dropout(case)
    with WithoutRandomness():
        assert_clips_as_the_plain_loop(case, tolerance, gradients=without)

    torch.manual_seed(1)
    cause, gradients, _ = by_raw_trace(*case)
    assert cause is None, str(cause)
    assert zoo.relative_error(gradients, without) > 2 * tolerance, "dropout changed nothing"
    torch.manual_seed(1)
    case.model.zero_grad()
    case.losses_of(case.model, case.batch)[1].backward()  # the same batch, so the same masks
    _assert_close(gradients[1], zoo.flat_grad(case.model), tolerance)


def _assert_close(found, expected, tolerance):
    error = zoo.relative_error(found, expected)
    assert error < tolerance, f"off by {error:.2g}, relative"
