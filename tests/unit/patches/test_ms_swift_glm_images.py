"""GLM-4.5V's template, in a miniature. tests/frameworks runs the real one."""

from tests.support import miniature
from tests.support.ranks import on_npu

SWIFT = {
    "swift/megatron/__init__.py": "import swift.template.templates.glm",
    "swift/template/templates/glm.py": """
        class GLM4_5VTemplate:
            def _encode(self, inputs):
                return {"input_ids": inputs, "mm_token_type_ids": [1]}
    """,
}


def encoded(folder):
    miniature.install_for("ms_swift_glm_images", folder, SWIFT)
    import swift.megatron

    return swift.template.templates.glm.GLM4_5VTemplate()._encode([5, 6])


def test_the_types_of_a_part_of_the_sample_are_left_out(tmp_path):
    assert on_npu(encoded, tmp_path, init=False) == [{"input_ids": [5, 6]}]
