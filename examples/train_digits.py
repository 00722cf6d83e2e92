"""Trains a classifier of scikit-learn's digits twice: on teenyc's kernels, and in plain torch.

    pip install '.[torch]' scikit-learn matplotlib
    python examples/train_digits.py

Both runs start from the same weights and see the same batches.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import teenyc.nn

WIDTH = 128
BATCH = 128


class Residual(torch.nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def torch_mlp(dim):
    fc1, fc2 = torch.nn.Linear(dim, 4 * dim), torch.nn.Linear(4 * dim, dim)
    return torch.nn.Sequential(OrderedDict(fc1=fc1, gelu=torch.nn.GELU("tanh"), fc2=fc2))


def classifier(nn, mlp):
    blocks = [Residual(torch.nn.LayerNorm(WIDTH), mlp(WIDTH)) for _ in range(2)]
    return torch.nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), *blocks, nn.Linear(WIDTH, 10))


def digits(device):
    """The training images and labels, then those for the test."""
    data = load_digits()
    parts = train_test_split(
        data.images / 16, data.target, test_size=0.25, random_state=0, stratify=data.target
    )
    train_x, test_x, train_y, test_y = (torch.tensor(part, device=device) for part in parts)
    return (train_x.float(), train_y), (test_x.float(), test_y)


def train(name, model, muon, data, epochs):
    """The loss at each step, and the test accuracy at the end."""
    (images, labels), (test_images, test_labels) = data
    # Muon is for the hidden matrices.
    hidden = {key: p for key, p in model.named_parameters() if ".fc" in key and p.dim() == 2}
    others = [p for key, p in model.named_parameters() if key not in hidden]
    optimisers = [muon(hidden.values(), lr=0.02), torch.optim.AdamW(others, lr=3e-3)]
    steps = epochs * -(-len(images) // BATCH)
    schedules = [torch.optim.lr_scheduler.LinearLR(each, 1.0, 0.0, steps) for each in optimisers]
    order, losses = torch.Generator().manual_seed(0), []
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(images), generator=order).split(BATCH):
            loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
            model.zero_grad()
            loss.backward()
            for each in optimisers + schedules:
                each.step()
            losses.append(loss.item())
        with torch.no_grad():
            accuracy = (model(test_images).argmax(1) == test_labels).float().mean().item()
        print(
            f"{name:6}  epoch {epoch:2}/{epochs}  loss {losses[-1]:.4f}  test accuracy {accuracy:.1%}",
            flush=True,
        )
    return losses, accuracy


def plot(runs, path):
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss", yscale="log")
    for (name, (losses, _)), style in zip(runs.items(), ("-", "--"), strict=True):
        axes.plot(losses, style, label=name)
    axes.legend()
    figure.savefig(path, format="png")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--plot", type=Path, default=Path("digits.png"), help="default: digits.png")
    options = parser.parse_args(argv)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if not options.plot.parent.is_dir() or options.plot.is_dir():
        parser.error("--plot must name a file in a folder that exists")

    torch.manual_seed(0)
    ours = classifier(teenyc.nn, teenyc.nn.MLP).to(options.device)
    plain = classifier(torch.nn, torch_mlp).to(options.device)
    plain.load_state_dict(ours.state_dict())
    data = digits(options.device)
    print(f"Training on {options.device}. The first step compiles the kernels.", flush=True)
    runs = {
        "teenyc": train("teenyc", ours, teenyc.nn.Muon, data, options.epochs),
        "torch": train("torch", plain, torch.optim.Muon, data, options.epochs),
    }
    plot(runs, options.plot)
    print(f"Wrote {options.plot}")
    return runs


if __name__ == "__main__":
    main()
