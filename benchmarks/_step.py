"""One step of a benchmark's job, as pretrain_gpt.py or the inference engine takes it."""

from typing import Any

import torch
from torch import Tensor

from benchmarks._jobs import Job
from npu_adapter.acceptance import job as training

#: The defaults of Megatron's command line, where the config's own differ.
_FUSIONS = {
    "gradient_accumulation_fusion": True,
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
    "apply_rope_fusion": True,
    "attention_softmax_in_fp32": False,
}


class Step(training.Trainer):
    """Its passes are one micro-batch, and leave the reduction of the gradients to `reduce`."""

    def __init__(self, sizes: Job) -> None:
        from megatron.core.fusions import fused_bias_geglu

        self.sizes, config = sizes, {**({} if sizes.requests else _FUSIONS), **sizes.config}
        if name := config.get("activation_func"):
            config["activation_func"] = getattr(fused_bias_geglu, name)
        job = training.Job(
            tp=config.get("tensor_model_parallel_size", 1),
            dtype=torch.bfloat16,
            spec=sizes.spec,
            sequence=sizes.tokens,
            vocabulary=sizes.vocabulary,
            distributed_optimizer=True,
            config=config,
            optimizer={"lr": 1e-4, "clip_grad": 1e-3},
        )
        super().__init__(job)
        self.config.finalize_model_grads_func = self.config.grad_scale_func = None
        # Made once, so that the counts hold nothing of a data loader.
        tokens = job.sequence // self.config.context_parallel_size
        self.inputs, self.labels = torch.randint(job.vocabulary, (2, 1, tokens)).to("npu")
        self.positions = torch.arange(tokens)[None].to("npu")
        self.count = torch.tensor(tokens, dtype=torch.int).to("npu")

    def start(self) -> None:
        from megatron.core import parallel_state

        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(
                self.job.tp,
                context_parallel_size=self.config.context_parallel_size,
                expert_model_parallel_size=self.config.expert_model_parallel_size,
            )
        super().start()

    def build_gpt(self) -> Any:
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
        from megatron.core.models.gpt import gpt_layer_specs as specs
        from megatron.core.package_info import MINOR

        config, job = self.config, self.job
        if config.is_hybrid_model:
            from megatron.core.models.mamba import MambaModel, mamba_layer_specs

            spec = mamba_layer_specs.mamba_stack_spec
            return MambaModel(config, spec, job.vocabulary, job.sequence, **self.sizes.model)
        if config.experimental_attention_variant == "dsa" and MINOR < 18:
            # There, no spec of a whole block takes it.
            spec = specs.get_gpt_layer_with_transformer_engine_spec(
                qk_layernorm=True, multi_latent_attention=True
            )
            attention = variants.get_dsa_module_spec_for_backend
            spec.submodules.self_attention = attention(config, specs.TESpecProvider())
        elif config.experimental_attention_variant:
            spec = variants.get_transformer_block_with_experimental_attention_variant_spec(config)
        else:
            spec = specs.get_gpt_decoder_block_spec(config, job.spec == "te", config.normalization)
        return training.gpt_model(job, config, spec, **self.sizes.model)

    def micro_batches(self) -> list[Tensor]:
        return [self.inputs]

    def model_inputs(self, rows: Tensor) -> dict[str, Any]:
        return {
            "input_ids": rows,
            "position_ids": self.positions,
            "attention_mask": None,
            "labels": self.labels,
        }

    def loss(self, token_losses: Tensor) -> tuple[Any, ...]:
        return token_losses.sum(), self.count.clone(), {}

    def zero(self) -> None:
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()

    def reduce(self) -> None:
        from megatron.core.distributed import finalize_model_grads

        finalize_model_grads([self.model])

    def whole(self) -> None:
        for phase in self.zero, self.passes, self.reduce, self.optimizer.step:
            phase()

    def decoding(self) -> Any:
        """An engine whose requests all have their prompts behind them."""
        from megatron.core.inference import config, contexts, engines, sampling_params
        from megatron.core.inference.model_inference_wrappers.gpt import gpt_inference_wrapper
        from megatron.core.inference.text_generation_controllers import text_generation_controller

        requests, prompt = self.sizes.requests, [1] * (self.sizes.tokens - 8)
        limits = config.InferenceConfig(
            max_sequence_length=self.sizes.tokens,
            buffer_size_gb=1,
            max_requests=requests,
            max_tokens=requests * self.sizes.tokens,
        )
        context = contexts.DynamicInferenceContext(self.config, limits)
        model = gpt_inference_wrapper.GPTInferenceWrapper(self.model.module.eval(), context)
        controller = text_generation_controller.TextGenerationController(model, _Tokenizer(self))
        engine = engines.DynamicInferenceEngine(controller, context)
        for number in range(requests):
            greedy = {"num_tokens_to_generate": 8, "top_k": 1, "termination_id": -1}
            engine.add_request(number, prompt, sampling_params.SamplingParams(**greedy))
        for _ in range(2):
            engine.step_modern()
        assert context.is_decode_only()
        return engine


class _Tokenizer:
    eod, bos, pad = -1, None, None

    def __init__(self, step: Step) -> None:
        self.vocab_size = step.job.vocabulary

    def detokenize(self, tokens: list[int], **options: Any) -> str:
        return ""
