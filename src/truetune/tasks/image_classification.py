"""Image classification: the model chooses one class for an image."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from truetune.backend.batch import Batch
from truetune.data.batching.collate import Padding, Tensors
from truetune.data.example import TokenizedExample
from truetune.data.reading.columns import Kind
from truetune.data.reading.examples import Example, Examples
from truetune.data.tokenization.image_encoder import image_example, noise_image, path_of
from truetune.data.tokenization.token_store import TokenStore
from truetune.data.tokenization.tokenize import Encoding, encode_each
from truetune.tasks.base import CLOSE, OPEN, Task
from truetune.tasks.class_names import ClassNumbers
from truetune.tasks.classification import Classification


class ImageClassification(Classification):
    """An example holds where its image is. A batch gets the pixels from the `ImageEncoder`."""

    name, title = "image_classification", "image classification"
    auto_class = "AutoModelForImageClassification"
    model_mapping = "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING"
    peft_type = None  # peft has no task type for images.
    kinds = ("images",)
    records_wanted = "a folder of images for each class, or a table of paths and labels"
    reads_images = True
    input_name = "image"
    learning_rate = 1e-5  # At 5e-5, DINOv2 loses its features within a few steps.

    def encode(self, records: Examples, encoding: Encoding) -> Iterator[TokenizedExample | None]:
        numbers = ClassNumbers(encoding.labels)

        def example(record: Example) -> TokenizedExample:
            assert record.image
            return image_example(record.image, numbers(record.target, record))

        return encode_each(records, example, encoding.counts)

    def inputs_of(
        self, records: Sequence[Example], encoding: Encoding
    ) -> list[TokenizedExample | None]:
        return [image_example(each.image, 0) if each.image else None for each in records]

    def dummy_example(self, ids: list[int], classes: int = 0) -> TokenizedExample:
        return image_example(noise_image(ids), 0)

    def canary(
        self, prompt: list[int], target: list[int], classes: int, draw: np.random.Generator
    ) -> TokenizedExample:
        return image_example(noise_image(prompt + target), int(draw.integers(classes)))

    def padding(self, pad_token_id: int) -> Padding:
        return {}

    def batch_of(self, examples: Sequence[TokenizedExample], tokenizer: Any) -> Tensors:
        return self.collate([tokenizer.loaded(example) for example in examples], 0)

    def lengths(self, items: TokenStore, tokenizer: Any) -> NDArray[np.int32]:
        return np.broadcast_to(np.array([tokenizer.patches, 0], np.int32), (len(items), 2))

    def refusal(self, config: PreTrainedConfig, model: str, kind: Kind) -> str:
        return (
            f"{model} ({config.model_type}) does not classify images. Choose a model such as "
            "DINOv2, ViT or ResNet."
        )

    def is_saved_in(self, config: PreTrainedConfig) -> bool:
        has_one_class = config.problem_type in (None, "single_label_classification")
        return Task.is_saved_in(self, config) and has_one_class and config.num_labels != 1

    def is_done_by(self, model: Any) -> bool:
        return False

    def fit_to_tokenizer(self, model: PreTrainedModel, tokenizer: Any) -> None:
        return

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[examples, classes]."""
        return model(pixel_values=batch["pixel_values"]).logits

    def prompt_of(self, example: TokenizedExample) -> list[int]:
        return []

    def input_in_words(self, example: TokenizedExample, tokenizer: Any) -> str:
        return str(path_of(example)).encode(errors="replace").decode()

    def preview(
        self, example: TokenizedExample, decode: Callable[[list[int]], str], labels: Any
    ) -> list[str]:
        label = self.describe(example.labels, None, labels)
        return [self.input_in_words(example, None), f"class: {OPEN}{label}{CLOSE}"]


TASK = ImageClassification()
