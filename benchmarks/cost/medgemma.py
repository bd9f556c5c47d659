"""LoRA at MedGemma's shapes: our step and captioning beside PEFT's step, as TRL runs it, and `generate`."""

from collections.abc import Sequence
from itertools import batched, chain
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.cost import ours
from benchmarks.cost.fusion import fuse
from benchmarks.cost.meta_gpu import meta_gpu
from benchmarks.cost.stock import trace_generate
from benchmarks.cost.tables import CACHED, GIB, Table, breakdown
from benchmarks.cost.timeline import Machine, Work, peak_bytes
from benchmarks.cost.tracer import Tracer
from benchmarks.cost.workload import BATCHES, H100, META, Captions, Workload, hold_weights, name_parts
from benchmarks.pretrained_groups import CAPTION_BATCHES, CAPTION_TOKENS, EPOCHS, GPU_BATCH
from benchmarks.stand_in import write_medgemma_stand_in, write_stand_in_data
from benchmarks.trl_peer import PADDING_MULTIPLE, with_our_lora
from medvlfm.builders.image_text import ImageTextSource
from medvlfm.config.pretrained import PretrainedRecipe
from medvlfm.data.tables.read import read_column
from medvlfm.utils.modules import repeated_blocks


class MedGemmaWorkload(Workload):
    def __init__(self, folder: Path) -> None:
        write_stand_in_data(folder, GPU_BATCH * BATCHES)
        keys = [f"model.llm.name={write_medgemma_stand_in(folder / 'model', 1)}", "model.llm.weights=random"]
        keys += [f"decode.max_new_tokens={CAPTION_TOKENS}", "decode.max_repeat=0"]
        super().__init__("medgemma-4b", keys)
        self.vocabulary = (family := self.family()).new_vocabulary(())
        template = family.template(self.vocabulary)
        self.prefix_length = len(template.prefix([0]))
        texts = read_column(folder / "images/train_captions.csv", "Caption").values()
        self.batches = list(batched(([0, *template.target(text)] for text in texts), GPU_BATCH, strict=True))

    def recipe(self, overrides: Sequence[str] = ()) -> PretrainedRecipe:
        recipe = super().recipe(overrides)
        assert isinstance(recipe, PretrainedRecipe)
        return recipe


class _Stock:
    """transformers' parts, joined here because its `forward` reads token IDs, which meta tensors lack."""

    def __init__(self, workload: MedGemmaWorkload, *, lora: bool) -> None:
        self._workload = workload
        with META:
            self.network = ImageTextSource(workload.recipe()).network(H100.dtype)
            if lora:
                with_our_lora(self.network, workload.recipe()).train()
        self.decoder, self.tower = self.network.get_decoder(), self.network.get_encoder("image")

    def watch(self, tracer: Tracer, *, compiled: bool) -> None:
        hold_weights(tracer, self.network)
        name_parts(tracer, {"towers": [self.tower], "LLM": [self.decoder]})
        for block in chain(repeated_blocks(self.tower), repeated_blocks(self.decoder)) if compiled else ():
            block.forward = tracer.scoped(block.forward, compiled=True)

    def embed(self, tokens: Tensor) -> Tensor:
        """The processor gives fp32 pixels."""
        pixels = self._workload.pixels(len(tokens)).permute(0, 3, 1, 2)
        pixels = torch.empty(pixels.shape).to(META, non_blocking=True).to(H100.dtype)
        visual = self.network.model.get_image_features(pixels, return_dict=True).pooler_output
        words = self.decoder.get_input_embeddings()(tokens.to(META, non_blocking=True))
        return torch.cat([visual, words[:, visual.shape[1] :]], 1)

    def loss(self, captions: Captions) -> Tensor:
        """Its head sees only the scored tokens, as TRL's does."""
        rows = [torch.zeros(self._workload.prefix_length + len(caption) - 1).long() for caption in captions]
        tokens = pad_sequence(rows, batch_first=True)
        tokens = F.pad(tokens, (0, -tokens.shape[1] % PADDING_MULTIPLE))
        # Images attend both ways, so every layer gets a whole mask.
        mask = torch.empty(len(tokens), 1, *2 * tokens.shape[1:], dtype=torch.bool, device=META)
        masks = dict.fromkeys(self.decoder.config.layer_types, mask)
        hidden = self.decoder(inputs_embeds=self.embed(tokens), attention_mask=masks, use_cache=False)[0]
        scored = torch.empty(sum(len(caption) - 1 for caption in captions), dtype=torch.long, device=META)
        return F.cross_entropy(self.network.lm_head(hidden.flatten(0, 1)[scored]).float(), scored)


def _stock_training(workload: MedGemmaWorkload, *, compiled: bool) -> Work:
    stock, starts = _Stock(workload, lora=True), []
    weights = [weight for weight in stock.network.parameters() if weight.requires_grad]
    heaviest, *typical = workload.typical_batches(lambda captions: max(map(len, captions)))
    with meta_gpu() as tracer:
        stock.watch(tracer, compiled=compiled)
        optimizer = torch.optim.AdamW(weights, fused=True)
        for captions in (heaviest, *typical):
            starts.append(len(tracer.events))
            (loss := stock.loss(captions)).backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
    steps = fuse(tracer.events[starts[1] :])
    return Work([(steps, 1 / len(typical))], len(heaviest), peak_bytes(fuse(tracer.events)))


def _stock_captioning(workload: MedGemmaWorkload) -> list[Work]:
    stock = _Stock(workload, lora=False)
    with META:  # Only the text model's `generate` takes embeddings.
        llm = AutoModelForCausalLM.from_config(stock.decoder.config, dtype=H100.dtype).eval()
    llm.model = stock.decoder

    @torch.no_grad()
    def generate(batch: int) -> None:
        embeddings = stock.embed(torch.zeros(batch, workload.prefix_length).long())
        llm.generate(inputs_embeds=embeddings, do_sample=False, max_new_tokens=CAPTION_TOKENS)

    with meta_gpu() as tracer:
        stock.watch(tracer, compiled=False)
        return [trace_generate(tracer, llm, generate, batch, CAPTION_TOKENS) for batch in CAPTION_BATCHES]


def estimates(folder: Path, machine: Machine) -> dict[str, Table]:
    workload = MedGemmaWorkload(folder)
    works = {
        "Ours, first epoch": ours.trace_training(workload),
        "Ours, cached features": ours.trace_training(workload, CACHED),
        "TRL": _stock_training(workload, compiled=False),
        "TRL, compiled blocks": _stock_training(workload, compiled=True),
        "Ours, captioning a split": ours.trace_captioning(workload, None),
        "`generate`": max(_stock_captioning(workload), key=lambda work: work.rate(machine)),
    }
    first, cached, eager, compiled, split, generate = (work.rate(machine) for work in works.values())
    overall = EPOCHS / (1 / first + (EPOCHS - 1) / cached)
    own_peak, _, eager_peak, compiled_peak, *_ = (work.peak_bytes for work in works.values())
    ratios = {
        "One epoch": (first / eager, first / compiled, 1.5),
        "Three epochs": (overall / eager, overall / compiled, 2.5),
        "Peak memory": (own_peak / eager_peak, own_peak / compiled_peak, 0.5),
        "Captioning a split": (split / generate, "", 3),
    }
    columns = "To the eager peer", "To the compiled peer", "Target"
    return {
        "MedGemma's shapes": [
            {"Work": name, "Batch": work.items, "Each second": work.rate(machine)}
            | {"Peak GiB": work.peak_bytes / GIB or ""}
            | breakdown(work, machine)
            for name, work in works.items()
        ],
        "Ratios": [{"Work": name} | dict(zip(columns, row, strict=True)) for name, row in ratios.items()],
    }
