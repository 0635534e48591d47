"""Ranks sentences by how close they are in meaning to a query, with MiniLM on the GPU.

python examples/rank_sentences.py
python examples/rank_sentences.py "a cheap lunch" "Soup is two euros." "The server is down."
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import vkdelegate

QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "The recipe calls for two eggs and a cup of flour.",
    "Running inference on a GPU can speed up a deep learning model.",
    "The train to Lisbon leaves at half past nine.",
    "Quantizing the weights makes a model smaller and quicker.",
    "She ran faster than anyone else in the marathon.",
]
MAX_SENTENCES, MAX_TOKENS = 64, 256


class Embedder(torch.nn.Module):
    """A unit vector for each sentence: the mean of its tokens' final states."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        total = (states * attention_mask.unsqueeze(-1)).sum(dim=1)
        return torch.nn.functional.normalize(total, dim=-1)


def export(name: str, precision: str, path: Path) -> None:
    """One file serves any number of sentences, of any length, within these bounds."""
    sizes = {
        0: torch.export.Dim("sentences", min=1, max=MAX_SENTENCES),
        1: torch.export.Dim("tokens", min=2, max=MAX_TOKENS),
    }
    example = (torch.ones(3, 8, dtype=torch.long), torch.ones(3, 8, dtype=torch.long))
    embedder = Embedder(AutoModel.from_pretrained(name)).eval()
    vkdelegate.export(embedder, example, path, precision=precision, dynamic_shapes=(sizes, sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [options.query, *options.sentences]
    embeddings = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "embedder.pte")
        export(options.model, options.precision, path)
        with vkdelegate.load(path) as model:
            for start in range(0, len(texts), MAX_SENTENCES):
                tokens = tokenizer(
                    texts[start : start + MAX_SENTENCES],
                    padding=True,
                    truncation=True,
                    max_length=MAX_TOKENS,
                    return_tensors="np",
                )
                embeddings.extend(model(tokens["input_ids"], tokens["attention_mask"]))

    scores = np.stack(embeddings[1:]) @ embeddings[0]
    print(f"{options.query}  [{model.device}]")
    for index in np.argsort(-scores):
        print(f"{scores[index]:6.3f}  {options.sentences[index]}")


if __name__ == "__main__":
    main()
