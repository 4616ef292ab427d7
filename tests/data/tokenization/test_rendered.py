"""Text that a chat template has already rendered gets the template's ids once."""

import pytest
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.data.tokenization.test_templates import CHATML, LLAMA, MISTRAL
from tests.tasks.encoding import encode_prompt
from truetune.data.reading.columns import Columns
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.messages import Turn, turns_of
from truetune.data.reading.records import BadRecordError
from truetune.data.tokenization.chat_template import ChatFormat
from truetune.data.tokenization.tokenize import DropCounts, Encoding, tokenize
from truetune.errors import InputError
from truetune.tasks.registry import task_named

CHAT = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "Yes"}]
MARKERS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|eot|>", "[INST]", "[/INST]"]


@pytest.fixture(params=[(CHATML, "<|im_end|>"), (LLAMA, "<|eot|>"), (MISTRAL, "</s>")])
def chatting(request):
    """A tokenizer of bytes, which adds a start token if its template writes one."""
    template, stop = request.param
    vocabulary = [*MARKERS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(MARKERS)
    if "bos_token" in template:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=stop)
    tokenizer.chat_template = template
    return tokenizer


def rendered(tokenizer, turns):
    prompting = turns[-1]["role"] == "user"
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompting)


def decoded(tokenizer, kind, prompt="", target="", turns=(), lost=None):
    examples = Examples(kind, Columns(), [Example(prompt, target, "line 1", tuple(turns))])
    (item,) = tokenize(
        examples, task_named("causal_lm"), Encoding(tokenizer, 200, None, lost or DropCounts())
    )
    return tokenizer.decode(item.input_ids)


def test_every_form_of_one_conversation_has_the_same_tokens(chatting):
    whole, prompt, lost = rendered(chatting, CHAT), rendered(chatting, CHAT[:1]), DropCounts()
    spaced = whole.replace("<s>", "\n<s>") + "\n"
    assert decoded(chatting, "text", target=spaced, lost=lost) == whole.strip()
    assert lost.rendered == 1
    for cell in (prompt, prompt.strip(), prompt.removeprefix("<s>")):
        for answer in ("Yes", whole.removeprefix(prompt)):
            assert decoded(chatting, "pairs", cell, answer) == whole.strip()
        assert chatting.decode(encode_prompt(cell, chatting, "causal_lm", 200)) == prompt
        assert chatting.decode(ChatFormat(chatting, 200).prompt_ids(cell)) == prompt
    turns = Turn("user", "Rain?"), Turn("assistant", f"Yes{chatting.eos_token}")
    assert decoded(chatting, "chat", turns=turns) == whole


def test_a_rendered_turn_is_named_and_a_mention_of_a_marker_is_not(chatting):
    prompt, answer = rendered(chatting, CHAT[:1]), Turn("assistant", "Yes")
    with pytest.raises(InputError, match="line 1: turn 1 is already rendered"):
        decoded(chatting, "chat", turns=[Turn("user", prompt), answer])
    with pytest.raises(BadRecordError, match="Give it as --text_column"):
        turns_of(prompt, "messages")
    assert "What is" in decoded(chatting, "chat", turns=[Turn("user", f"What is {prompt}"), answer])
