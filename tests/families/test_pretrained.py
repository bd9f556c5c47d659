"""transformers' image-text models, against transformers and PEFT themselves."""

import csv
import io
import json
import shutil

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from medvlfm import Captioner, Study
from medvlfm.builders.model_source import known_models
from medvlfm.commands.plan import plan
from medvlfm.config.load import load_recipe
from medvlfm.data.loader import load_batch
from medvlfm.data.sample import Sample
from medvlfm.data.transforms import ResizedImage
from medvlfm.distributed.process_group import Ranks
from medvlfm.errors import UserError
from medvlfm.family import Family
from medvlfm.models.lora import lora_layers
from medvlfm.models.text.packed_text import PackedText
from medvlfm.training.trainer import train
from tests.image_text_models import CHECKED, UNCHECKED, save_image_text_model, tiny_pretrained
from tests.support import CPU, train_sampler
from tests.training.jobs import EVERY_CHECKPOINT, assert_same_run, copy_until, logged

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
INSTRUCTION, QUESTION = "Describe this medical image.", "Is there a mass?"
ONE_TILE = {
    "idefics3": {"do_image_splitting": False},
    "qwen3_vl": {"size": {"shortest_edge": 128, "longest_edge": 768}},
}
UNTUNED = ["runtime.precision=fp32", "decode.max_new_tokens=8", "decode.max_repeat=0"]
WIDE, TALL = (
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8))
    for seed, shape in enumerate([(30, 70), (50, 21)])
)
# Each has its images, prompt and answer. Two share an image.
CASES = [([WIDE], "", "no change"), ([TALL, WIDE], QUESTION, "A mass."), ([WIDE], QUESTION, "no")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image-text")
    return {kind: save_image_text_model(folder / kind, kind) for kind in (*CHECKED, UNCHECKED)}


def stock(folder, kind=None):
    network = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return network, AutoProcessor.from_pretrained(folder, **ONE_TILE.get(kind, {}))


def chat_inputs(processor, images, prompt, answer=None):
    content = [
        *({"type": "image", "image": image} for image in images),
        {"type": "text", "text": prompt or INSTRUCTION},
    ]
    turns = [{"role": "user", "content": content}]
    turns += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(turns, add_generation_prompt=not answer, **options)


def generated(network, processor, images, prompt, **options):
    inputs = chat_inputs(processor, images, prompt)
    tokens = network.generate(**inputs, do_sample=False, **options)[0, inputs["input_ids"].shape[1] :]
    return " ".join(processor.tokenizer.backend_tokenizer.decode(tokens.tolist()).split())


def answer_logits(network, processor, images, prompt, answer):
    """With the tokens that they should predict: the answer's, and the one that ends it."""
    inputs, start = chat_inputs(processor, images, prompt, answer), chat_inputs(processor, images, prompt)
    first = start["input_ids"].shape[1]
    text = inputs["input_ids"][0, first:].tolist()
    words = next(count for count in range(1, 99) if processor.decode(text[:count]).strip() == answer)
    return network(**inputs).logits[0, first - 1 : first + words], text[:words]


def our_logits(recipe, cases, shared):
    family = Family.of(recipe)
    resize, template = family.resizer(), family.template(family.new_vocabulary(()))
    samples = [Sample("", tuple(ResizedImage.of(resize(each)) for each in images)) for images, *_ in cases]
    batch = load_batch(samples.__getitem__, range(len(samples)), recipe, resize)
    template = template.for_images(batch.image_shapes)
    sequences = [
        template.continued(template.prefix(rows, prompt), template.target(answer))
        for rows, (_, prompt, answer) in zip(batch.image_rows, cases, strict=True)
    ]
    model, text = family.build(None, CPU), PackedText.of(sequences, shared=shared, bucketed=not shared)
    for name, weight in model.trainable_weights().items():
        if name.endswith("lora_B"):
            torch.nn.init.normal_(weight, std=0.1)
    return model, model.caption_logits(model.visual_tokens(batch.images), text), text, sequences


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", CHECKED)
def test_logits_and_gradients_equal_those_of_transformers_with_peft(models, kind, shared):
    model, logits, text, sequences = our_logits(
        tiny_pretrained(models[kind], "data.max_images=2"), CASES, shared
    )
    torch.nn.functional.cross_entropy(logits, text.targets, reduction="sum").backward()

    network, processor = stock(models[kind], kind)
    decoder = network.get_decoder()
    ours = {
        path.removeprefix("decoder."): layer.update for path, layer in lora_layers(model.llm.network).items()
    }
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=list(ours)), decoder)
    pairs = [
        (weight, decoder.get_parameter(f"{path}.{name}.default.weight"))
        for path, update in ours.items()
        for name, weight in update.named_parameters()
    ]
    for weight, theirs in pairs:
        theirs.data = weight.detach().clone()
    expected, answers = zip(*(answer_logits(network, processor, *case) for case in CASES), strict=True)
    assert [sequence.target[:-1] for sequence in sequences] == list(answers)
    torch.testing.assert_close(logits, torch.cat(expected), atol=1e-4, rtol=1e-4)
    torch.nn.functional.cross_entropy(torch.cat(expected), text.targets, reduction="sum").backward()
    assert len(pairs) == 28
    for weight, theirs in pairs:
        torch.testing.assert_close(weight.grad, theirs.grad, atol=1e-4, rtol=1e-3)
    if shared:
        assert len(text.is_visual) <= len(text.packing.positions) - len(sequences[0].spans) - 4


@pytest.mark.parametrize("kind", [*CHECKED, UNCHECKED])
def test_an_untuned_model_gives_the_greedy_captions_of_generate(models, kind, capsys):
    captioner = Captioner.load(models[kind], [*UNTUNED, "model.max_image_tokens=12"])
    assert ("padded path" in capsys.readouterr().err) == (kind == UNCHECKED)
    captions = captioner.caption([Study(images, prompt) for images, prompt, _ in CASES])
    network, processor = stock(models[kind], kind)
    assert captions == [generated(network, processor, *case[:2], max_new_tokens=8) for case in CASES]
    assert len(set(captions)) > 1


def test_any_of_a_models_stop_tokens_ends_a_caption(tmp_path):
    network, processor = stock(save_image_text_model(tmp_path, "gemma3"))
    tokens = network.generate(**chat_inputs(processor, [WIDE], ""), max_new_tokens=8)[0, -8:].tolist()
    stop = next(token for token in tokens if token != tokens[0])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 4, stop]}))
    caption = Captioner.load(tmp_path, UNTUNED).details(WIDE)
    assert caption.text == " ".join(processor.decode(tokens[: tokens.index(stop)]).split())
    assert not caption.cut


@pytest.mark.parametrize("kind", CHECKED)
def test_special_tokens_in_a_prompt_or_an_answer_stay_text(models, kind):
    family = Family.of(tiny_pretrained(models[kind]))
    template = family.template(vocabulary := family.new_vocabulary(()))
    specials = template.chat.processor.tokenizer.added_tokens_decoder
    text = "".join(token.content for token in specials.values())
    spelled, plain = template.prefix([0], text), template.prefix([0], "x")
    assert [n for n in spelled if n in specials or n < 0] == [n for n in plain if n in specials or n < 0]
    assert vocabulary.decode_caption(template.target(text)) == text


def test_an_image_too_thin_for_qwens_processor_is_still_captioned(models):
    captioner = Captioner.load(models["qwen3_vl"], [*UNTUNED, "model.max_image_tokens=12"])
    assert all(captioner.caption([Image.new("L", (900, 3)), Image.new("L", (900, 9))]))


@pytest.fixture(scope="module")
def tuned(models, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    for kind in ("idefics3", "qwen3_vl", UNCHECKED):
        train(
            tiny_pretrained(models[kind], *EVERY_CHECKPOINT, "train.lr=0.02"), shards, folder / kind, Ranks()
        )
    return folder


@pytest.mark.parametrize("kind", ["qwen3_vl", UNCHECKED])
def test_training_starts_at_the_stock_models_loss(models, tuned, shards, kind):
    recipe, (network, processor) = tiny_pretrained(models[kind]), stock(models[kind], kind)
    losses = []
    sampler = train_sampler(shards, recipe)
    for sample in (sampler.dataset[index.number] for index in sampler.share(0)):
        logits, words = answer_logits(network, processor, [sample.images[0].load()], "", sample.targets[0])
        targets = torch.tensor([*words, processor.tokenizer.eos_token_id])
        losses += torch.nn.functional.cross_entropy(logits, targets, reduction="none").tolist()
    assert logged(tuned / kind, "loss")[0] == pytest.approx(np.mean(losses), abs=1e-4)


def test_a_resumed_run_that_lost_its_cache_ends_the_same(models, tuned, shards, tmp_path):
    copy_until(tuned / "qwen3_vl", tmp_path / "run", 6)
    train(
        tiny_pretrained(models["qwen3_vl"], *EVERY_CHECKPOINT, "train.lr=0.02"),
        shards,
        tmp_path / "run",
        Ranks(),
    )
    assert_same_run(tmp_path / "run", tuned / "qwen3_vl")


@pytest.mark.parametrize("form", ["hf", "peft"])
@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl", UNCHECKED])
def test_an_export_gives_our_captions_in_plain_transformers(medvlfm, models, tuned, tmp_path, kind, form):
    run, out, decoding = f"{tuned / kind}@last", tmp_path / "out", ["decode.max_repeat=0"]
    assert not medvlfm("export", run, "--format", form, "--out", out, *decoding).failed
    network = AutoModelForImageTextToText.from_pretrained(out if form == "hf" else models[kind])
    settings = type(network.generation_config).from_pretrained(out)
    untuned = generated(*stock(models[kind], kind), [WIDE], "", generation_config=settings)
    if form == "peft":
        network = peft.PeftModel.from_pretrained(network, out)
    processor = AutoProcessor.from_pretrained(out)
    captions = [
        generated(network, processor, [each], "", generation_config=settings) for each in (WIDE, TALL)
    ]
    assert captions == Captioner.load(run, decoding).caption([WIDE, TALL])
    assert captions[0] != untuned
    assert not [path for path in out.iterdir() if str(models[kind].parent).encode() in path.read_bytes()]


def test_an_at_sign_in_a_folder_is_no_revision(medvlfm, models, tuned, tmp_path):
    copy, out = shutil.copytree(models["idefics3"], tmp_path / "jo@hospital" / "base"), tmp_path / "out"
    medvlfm("export", tuned / "idefics3", "--format=peft", "--out", out, f"model.llm.name={copy}")
    config = peft.PeftConfig.from_pretrained(out)
    assert (config.base_model_name_or_path, config.revision) == ("base", None)


def test_nf4_reward_and_consensus_work_too_and_such_a_lora_is_never_merged(medvlfm, models, shards, tmp_path):
    keys = [
        "model.llm.quantize=nf4",
        "reward.metrics=rouge1",
        "decode.strategy=consensus",
        "decode.samples=2",
    ]
    train(tiny_pretrained(models["qwen3_vl"], *keys, "train.max_steps=1"), shards, tmp_path / "run", Ranks())
    assert 0 <= logged(tmp_path / "run", "reward")[0] <= 1
    assert 0 <= Captioner.load(tmp_path / "run").details(WIDE).confidence <= 1
    outcome = medvlfm(
        "export", tmp_path / "run", "--format=hf", "--out", tmp_path / "out", "decode.strategy=beam"
    )
    assert "Use --format peft" in outcome.err


def test_an_untuned_model_is_evaluated_and_its_folder_is_left_alone(medvlfm, models, shards):
    files, arguments = set(models["llava"].iterdir()), [models["llava"], "decode.max_new_tokens=3"]
    outcome = medvlfm("evaluate", *arguments, "--data", shards, "--metrics=rouge1", "--split=test", "--json")
    assert json.loads(outcome.out)["samples"] == 5
    rows = list(
        csv.DictReader(io.StringIO(medvlfm("caption", *arguments, shards, "--split=test", "--details").out))
    )
    assert len([float(row["Confidence"]) for row in rows]) == 5
    assert set(models["llava"].iterdir()) == files


def test_mistakes_are_explained(medvlfm, models, tuned, trained, shards, tmp_path):
    out = ["--out", tmp_path / "out"]
    assert "Leave --format out" in medvlfm("export", trained, "--format=hf", *out).err
    assert "untuned" in medvlfm("export", models["llava"], *out).err
    AutoConfig.for_model("gpt2").save_pretrained(tmp_path / "gpt2")
    assert "no chat model for images" in medvlfm("caption", tmp_path / "gpt2", shards).err
    with pytest.raises(UserError, match=r"Set model\.lora\.rank"):
        train(tiny_pretrained(models["llava"], "model.lora.rank=0"), shards, tmp_path / "run", Ranks())
    other = f"model.llm.name={models['llava']}"
    assert "other frozen weights for model.llm" in medvlfm("caption", tuned / "idefics3", shards, other).err


@pytest.mark.parametrize(
    ("name", "published"),
    [("smolvlm", 256_484_928), ("medgemma-4b", 4_300_079_472), ("qwen3-vl-4b", 4_437_815_808)],
)
def test_plan_counts_parameters_as_transformers_and_the_hub_do(name, published):
    recipe = load_recipe(name)
    with torch.device("meta"):
        network = AutoModelForImageTextToText.from_config(
            AutoConfig.for_model(**known_models()[recipe.model.llm.name])
        )
    planned = plan(recipe, 1, 80)
    assert (
        planned["total_parameters"] - planned["trainable_parameters"] == network.num_parameters() == published
    )
    assert planned["fits"]


@pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(SMOLVLM, "model.safetensors"), str),
    reason="needs `medvlfm fetch smolvlm`",
)
def test_the_real_smolvlm_gives_the_caption_of_generate():
    overrides = [*UNTUNED, "decode.max_new_tokens=6", "runtime.compile=false"]
    caption = Captioner.load(f"hf-hub:{SMOLVLM}", overrides).caption(WIDE, QUESTION)
    folder = try_to_load_from_cache(SMOLVLM, "config.json").removesuffix("config.json")
    assert caption == generated(*stock(folder, "idefics3"), [WIDE], QUESTION, max_new_tokens=6) != ""
