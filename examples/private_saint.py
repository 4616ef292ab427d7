"""Predict students' next answers with a sequence-first transformer, with and without privacy.

    python examples/private_saint.py spanish_kt/students.jsonl

The model is SAINT (Choi et al., 2020), from plain `nn.Transformer`. Each line of the file is one
student, with lists `item_ids`, `skill_ids` and `correct`, as in the Spanish data of Lindsey,
Shroyer, Pashler and Mozer (2014).

**Epsilon here protects one window of answers, not a student.** That data has 37 students, too few
to hide any one of them and still learn. Windows do not overlap, so an answer is in just one.
"""

import argparse
import json
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from truetune.opacus import PrivacyEngine

FIELDS = ("item_ids", "skill_ids", "correct")
NO_ANSWER_YET = 2


class Saint(nn.Module):
    """The encoder reads the exercises so far, the decoder the answers before the current one."""

    def __init__(self, exercises, skills, window, width=32, dropout=0.1):
        super().__init__()
        self.exercises, self.skills = nn.Embedding(exercises, width), nn.Embedding(skills, width)
        self.answers, self.positions = nn.Embedding(3, width), nn.Embedding(window, width)
        self.transformer = nn.Transformer(width, 4, 1, 1, 2 * width, dropout)
        self.right = nn.Linear(width, 1)
        for table in (self.exercises, self.skills, self.answers, self.positions):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, item_ids, skill_ids, correct):
        """Each is [windows, answers]; so are the logits."""
        length, device = correct.size(1), correct.device
        positions = self.positions(torch.arange(length, device=device)[None])
        asked = self.exercises(item_ids) + self.skills(skill_ids) + positions
        earlier = F.pad(correct[:, :-1], (1, 0), value=NO_ANSWER_YET)
        answered = self.answers(earlier) + positions
        # Padding comes last, so hiding the future hides it too.
        future = nn.Transformer.generate_square_subsequent_mask(length, device)
        states = self.transformer(
            asked.permute(1, 0, 2),
            answered.permute(1, 0, 2),
            src_mask=future,
            tgt_mask=future,
            memory_mask=future,
        )
        return self.right(states.permute(1, 0, 2) + asked).squeeze(2)


def windows_of(students, size):
    return [
        {field: torch.tensor(student[field][start : start + size]) for field in FIELDS}
        for student in students
        for start in range(0, len(student["correct"]), size)
    ]


def collate(windows):
    def padded(rows):
        return nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

    inputs = {field: padded(window[field] for window in windows) for field in FIELDS}
    return inputs, padded(torch.ones(len(window["correct"]), dtype=bool) for window in windows)


def predictions(model, batch):
    inputs, mask = batch
    return model(**inputs)[mask], inputs["correct"][mask].float()


def loss_of(model, batch):
    return F.binary_cross_entropy_with_logits(*predictions(model, batch))


def train(model, optimizer, loader, epochs):
    model.train()
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()


def area_under_curve(scores, labels):
    """The chance that a right answer scores above a wrong one; a tie counts as half."""
    right, wrong = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(wrong, right) + torch.searchsorted(wrong, right, right=True)
    return below.sum().item() / (2 * len(right) * len(wrong))


@torch.no_grad()
def held_out_auc(model, windows):
    return area_under_curve(*predictions(model.eval(), collate(windows)))


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("students", type=Path)
    # Given here because sizes read from the data would be released with the model.
    parser.add_argument("--exercises", type=int, default=409)
    parser.add_argument("--skills", type=int, default=221)
    parser.add_argument("--window", type=int, default=32)
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--learning_rate", type=float, default=5e-3)
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    warnings.filterwarnings("ignore", "enable_nested_tensor")  # nn.Transformer prefers batch-first
    students = [json.loads(line) for line in options.students.read_text().splitlines() if line]
    held_out = windows_of(students[::5], options.window)
    records = windows_of([s for k, s in enumerate(students) if k % 5], options.window)
    print(f"{len(records)} windows to train on, and {len(held_out)} of other students held out")

    def set_up():
        torch.manual_seed(0)
        model = Saint(options.exercises, options.skills, options.window)
        optimizer = torch.optim.Adam(model.parameters(), options.learning_rate)
        loader = DataLoader(records, options.batch_size, shuffle=True, collate_fn=collate)
        return model, optimizer, loader

    model, optimizer, loader = set_up()
    train(model, optimizer, loader, options.epochs)
    print(f"ordinary: AUC {held_out_auc(model, held_out):.3f}", flush=True)

    model, optimizer, loader = set_up()
    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        target_epsilon=options.epsilon,
        target_delta=options.delta,
        epochs=options.epochs,
        max_grad_norm=0.1,
    )
    train(model, optimizer, loader, options.epochs)
    print(
        f"private:  AUC {held_out_auc(model, held_out):.3f}, epsilon "
        f"{engine.get_epsilon(options.delta):.2f} at delta {options.delta:g} for one window of "
        f"{options.window} answers, not for a student"
    )


if __name__ == "__main__":
    main()
