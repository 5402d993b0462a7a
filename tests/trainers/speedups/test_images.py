"""LLaVA, with images and without."""

import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image

from tests import tiny

TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def llava(model, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **options)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.AutoConfig.from_pretrained(model, vocab_size=len(tokenizer)),
        image_token_index=len(tokenizer) - 1,
    )
    torch.manual_seed(0)
    policy = transformers.LlavaForConditionalGeneration(config)
    policy.generation_config.suppress_tokens = [config.image_token_index]
    policy.save_pretrained(tmp_path / "llava")
    processor.save_pretrained(tmp_path / "llava")
    return str(tmp_path / "llava")


@pytest.mark.parametrize("has_images", [True, False])
def test_llava_gets_stocks_update_and_is_packed_on_text(compare, llava, caplog, has_images):
    rows = [{"prompt": [{"role": "user", "content": f"What is in picture {i}"}], "number": i} for i in range(8)]
    rows = [
        row | {"image": Image.new("RGB", (8, 8), (30 * i, 0, 0))} if has_images else row for i, row in enumerate(rows)
    ]

    def reward(number, **kwargs):
        return [float(i % 3 * (value % 2)) for i, value in enumerate(number)]

    ours, stock = compare(policy=llava, reward=reward, train_dataset=Dataset.from_list(rows))
    assert (sum(ours["trained_on"]) < sum(stock["trained_on"]) / 2) == (not has_images)
    assert ("not used for batches with images" in caplog.text) == has_images
