"""A plugin for ms-swift: each family's handling of images, in ChatML and for our tokenizer."""

from swift.template import TEMPLATE_MAPPING, register_template
from swift.template.templates.utils import ChatmlTemplateMeta

from tests.frameworks.ms_swift.families import FAMILIES, ID

# ms-swift knows the published ids, which would take a vocabulary of 150,000.
_IDS = {
    "qwen": {"image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"]},
    "glm": {f"{end}_of_image_token": ID[f"<|{end}_of_image|>"] for end in ("begin", "end")},
    "gemma": {},
}

for kind, images in {f.kind: f.images for f in FAMILIES.values() if f.images}.items():
    name = "glm4_5v" if kind == "glm4v_moe" else kind.removesuffix("_moe")
    published = TEMPLATE_MAPPING[name].template_cls
    ours = type(published.__name__, (published,), _IDS[images])
    register_template(ChatmlTemplateMeta(f"chatml_{kind}", template_cls=ours))
