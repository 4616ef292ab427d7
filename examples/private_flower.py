"""Federated rounds with Flower, in which each client keeps its own privacy budget.

    python examples/private_flower.py enrol a.csv b.csv --epsilon 4
    python examples/private_flower.py run a.csv b.csv --rounds 10

Each file is one client's CSV, with the columns `sentence` and `label` (0 or 1). `enrol` writes its
ledger, a.csv.ledger, with the budget and the noise. The server has no say in either. A client
charges each round to its ledger before it trains, so its epsilon adds up across rounds, restarts
and servers, and it refuses a round that would pass its budget. Never delete a ledger, or put an
older copy in its place.

A client sends its noised weights, its epsilon and its number of records, which is public. It sends
no loss, no accuracy and no text of an error. Epsilon covers one record of one client, and does not
cover how long a reply takes.

`run` drives the strategy and the clients in one process. For a real federation, name the same two
apps in the pyproject.toml of a Flower app, start a node beside each file, and call `flwr run`:

    [tool.flwr.app.components]
    serverapp = "private_flower:server"
    clientapp = "private_flower:client"

    flower-supernode --superlink HOST:9092 --node-config 'data="/data/a.csv"'

Flower sends the app's code to the nodes, so a holder of data must trust whoever starts the run.
"""

import argparse
import csv
import logging
import re
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from filelock import FileLock
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity
from torch import nn
from torch.utils.data import DataLoader

from truetune.opacus import PrivacyEngine

BUCKETS, LEARNING_RATE, MAX_GRAD_NORM = 8192, 2.0, 1.0
ROUNDS, MODEL_FILE = 10, "out/private_flower.pt"
client, server = ClientApp(), ServerApp()


class BudgetSpentError(Exception):
    """Its text follows from the ledger alone, so the server may see it."""


def new_model():
    return nn.Linear(BUCKETS, 2)


def features(text):
    """Words are hashed, since a vocabulary would be made from the private records."""
    buckets = [zlib.crc32(word.encode()) % BUCKETS for word in re.findall(r"\w+", text.lower())]
    return torch.zeros(BUCKETS).index_fill(0, torch.tensor(buckets, dtype=torch.long), 1)


def read_records(data):
    with Path(data).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        return [(features(row["sentence"]), ("0", "1").index(row["label"])) for row in rows]


class Ledger:
    """A checkpoint of PrivacyEngine with no weights, which is written whole or not at all."""

    def __init__(self, data):
        self.path = Path(f"{Path(data).resolve()}.ledger")
        self._lock = FileLock(f"{self.path}.lock")

    def create(self, **terms):
        with self._lock:
            if self.path.exists():
                raise SystemExit(f"{self.path} exists, and a new one would forget what it spent.")
            self._write(PrivacyEngine(), terms)

    def read(self):
        """A missing or damaged file is an error, and never a new budget."""
        engine = PrivacyEngine()
        return engine, engine.load_checkpoint(path=self.path, module=nn.Module())["terms"]

    def charge(self, steps):
        """Stores the cost of an epoch of so many steps, and gives the epsilon spent in all."""
        with self._lock:
            engine, terms = self.read()
            for _ in range(steps):
                engine.accountant.step(noise_multiplier=terms["noise"], sample_rate=1 / steps)
            if not (epsilon := engine.get_epsilon(terms["delta"])) <= terms["epsilon"]:
                raise BudgetSpentError(
                    f"This round would bring epsilon to {epsilon:.2f}, past the budget of "
                    f"{terms['epsilon']:g}."
                )
            self._write(engine, terms)
        return epsilon

    def _write(self, engine, terms):
        engine.save_checkpoint(path=self.path, module=nn.Module(), checkpoint_dict={"terms": terms})


def train_an_epoch(model, loader, noise):
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), LEARNING_RATE),
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=MAX_GRAD_NORM,
    )
    for inputs, labels in loader:
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def one_round(weights, data):
    ledger, model = Ledger(data), new_model()
    _, terms = ledger.read()
    model.load_state_dict(weights.to_torch_state_dict())
    loader = DataLoader(read_records(data), terms["batch_size"])
    epsilon = ledger.charge(len(loader))  # A crash from here on wastes a charge, and loses none.
    train_an_epoch(model, loader, terms["noise"])
    metrics = MetricRecord({"num-examples": len(loader.dataset), "epsilon": epsilon})
    return RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})


@client.train()
def train(message, context):
    try:
        reply = one_round(message.content["arrays"], context.node_config["data"])
    except BudgetSpentError as refusal:
        reply = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(refusal))
    except Exception:  # Flower would send the error's text, which may quote a record.
        logging.exception("The round failed for %s.", context.node_config.get("data"))
        reply = Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "It failed. See the client's log.")
    return Message(reply, reply_to=message)


def largest_epsilon(replies, _):
    """FedAvg would report the mean, which is no client's guarantee."""
    return MetricRecord({"largest epsilon": max(each["metrics"]["epsilon"] for each in replies)})


@server.main()
def federate(grid, context):
    config, model = context.run_config, new_model()
    path = Path(config.get("model-file", MODEL_FILE))
    if path.exists():
        model.load_state_dict(torch.load(path, weights_only=True))
    strategy = FedAvg(
        fraction_evaluate=0,  # A client's own scores would not be covered by its epsilon.
        min_train_nodes=1,
        min_available_nodes=1,
        train_metrics_aggr_fn=largest_epsilon,
    )
    result = strategy.start(grid, ArrayRecord(model.state_dict()), config.get("rounds", ROUNDS))
    if not result.arrays:
        raise SystemExit("No client took a round, so no model was written.")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(result.arrays.to_torch_state_dict(), path)


class LocalGrid(Grid):
    """Hands each message to the client app in this process, with the context of its node."""

    set_run = run = create_message = push_messages = pull_messages = None  # FedAvg uses none.

    def __init__(self, files):
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self._files = dict(enumerate(files, 2))

    def get_node_ids(self):
        return list(self._files)

    def send_and_receive(self, messages, *, timeout=None):
        return [client(each, self._context(each.metadata.dst_node_id)) for each in messages]

    def _context(self, node):
        return Context(1, node, {"data": self._files[node]}, RecordDict(), {})


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    enrol, run = commands.add_parser("enrol"), commands.add_parser("run")
    enrol.add_argument("files", nargs="+")
    enrol.add_argument("--epsilon", type=float, default=8)
    enrol.add_argument("--delta", type=float, default=1e-5)
    enrol.add_argument("--noise", type=float, default=1.5)
    enrol.add_argument("--batch_size", type=int, default=256)
    run.add_argument("files", nargs="+")
    run.add_argument("--rounds", type=int, default=ROUNDS)
    run.add_argument("--model_file", default=MODEL_FILE, help="training goes on from it, if any")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    if options.command == "enrol":
        terms = {name: vars(options)[name] for name in ("epsilon", "delta", "noise", "batch_size")}
        for data in options.files:
            read_records(data)  # A bad record fails here, and not where the server would notice.
            Ledger(data).create(**terms)
        return
    config = {"rounds": options.rounds, "model-file": options.model_file}
    server(LocalGrid(options.files), Context(1, 1, {}, RecordDict(), config))
    for data in options.files:
        engine, terms = Ledger(data).read()
        print(f"{data}: epsilon {engine.get_epsilon(terms['delta']):.2f} of {terms['epsilon']:g}")


if __name__ == "__main__":
    main()
