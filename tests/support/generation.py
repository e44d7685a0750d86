"""Generates with each of Megatron's engines in any release, and scores the text without a cache."""

import dataclasses
import functools
import inspect
import warnings

import torch

from tests.support.gpt import Job, fill_weights, gpt_model, start_megatron, transformer_config
from tests.support.rank import device, megatron_release
from tests.support.releases import installed_version, release_of

LONGEST = 128
GPT = Job(spec="te", sequence=LONGEST, config={"kv_channels": 16})
MLA = {
    "multi_latent_attention": True,
    "num_query_groups": None,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 24,
}
MOE = {"num_moe_experts": 4, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3}


def gpt(dtype=torch.float32, spec="te", tp=1, pp=1, **config):
    return GPT.but(dtype=dtype, spec=spec, tp=tp, pp=pp, config={**GPT.config, **config})


@dataclasses.dataclass(frozen=True)
class Case:
    job: Job = GPT
    engine: str = "dynamic"  # Or "static", as built by default, or "legacy".
    lengths: tuple = (35, 3, 14, 1)  # With blocks of 16, the third gets a block while decoding.
    shared: int = 0  # Further tokens, with which every prompt begins.
    new_tokens: int = 4
    positions: str = "rope"
    # Further keywords for the requests and the dynamic context, and attributes for the config.
    sampling: dict = dataclasses.field(default_factory=dict)
    context: dict = dataclasses.field(default_factory=dict)
    attributes: dict = dataclasses.field(default_factory=dict)

    @property
    def prompts(self):
        generator = torch.Generator().manual_seed(0)
        own = [torch.randint(60, (n,), generator=generator).tolist() for n in self.lengths]
        return [[*range(self.shared), *tokens] for tokens in own]


class Digits:
    eod, bos, pad, vocab_size = -1, None, None, GPT.vocabulary

    def tokenize(self, text):
        return [int(word) for word in text.split()]

    def detokenize(self, ids, **_):
        return " ".join(map(str, ids))

    def offsets(self, ids, text):
        return [0] * len(ids)


def build(case):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer.module import Float16Module

    config = transformer_config(case.job)
    vars(config).update(case.attributes)
    if not parallel_state.is_initialized():
        experts = config.expert_model_parallel_size
        groups = {"expert_model_parallel_size": experts, "expert_tensor_parallel_size": 1}
        start_megatron(case.job.tp, case.job.pp, **groups)
    job = case.job if megatron_release() >= (0, 13) else case.job.but(spec="local")
    has_te = job.spec == "te"
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, has_te, config.normalization)
    model = gpt_model(job, config, spec, position_embedding_type=case.positions).to(device())
    fill_weights(model)
    return (model if case.job.dtype == torch.float32 else Float16Module(config, model)).eval()


def _with_known(function, **keywords):
    known = inspect.signature(function).parameters
    return function(**{name: value for name, value in keywords.items() if name in known})


def _dynamic_context(config, case):
    from megatron.core.inference.contexts import DynamicInferenceContext

    settings = {
        "max_sequence_length": LONGEST,
        "buffer_size_gb": 0.001,
        "block_size_tokens": 16,
        "max_requests": 16,
        "max_tokens": 256,
        "materialize_only_last_token_logits": False,
        **case.context,
    }
    if megatron_release() >= (0, 17):
        from megatron.core.inference.config import InferenceConfig

        return DynamicInferenceContext(config, InferenceConfig(**settings))
    stages = case.job.pp if megatron_release() >= (0, 16) else 1
    return _with_known(
        DynamicInferenceContext,
        params_dtype=config.params_dtype,
        num_layers=config.num_layers // stages,
        kv_channels=config.kv_channels,
        num_attention_heads=config.num_query_groups,
        cache_mla_latent=getattr(config, "cache_mla_latents", False),
        kv_lora_rank=getattr(config, "kv_lora_rank", None),
        qk_pos_emb_head_dim=getattr(config, "qk_pos_emb_head_dim", None),
        buffer_guaranteed_fraction=0.1,
        chunk_size_tokens=settings["block_size_tokens"],
        max_requests_override=settings["max_requests"],
        max_tokens_override=settings["max_tokens"],
        **settings,
    )


def start_engine(case):
    from megatron.core.inference import contexts, engines
    from megatron.core.inference.model_inference_wrappers.gpt import gpt_inference_wrapper
    from megatron.core.inference.text_generation_controllers import text_generation_controller

    model, batch = build(case), -(-len(case.lengths) // 4) * 4
    config = model.config
    if case.engine == "dynamic":
        context = _dynamic_context(config, case)
    else:
        context = contexts.StaticInferenceContext(batch, LONGEST)
    older = []
    if megatron_release() < (0, 17):
        from megatron.core.inference.model_inference_wrappers import inference_wrapper_config

        sizes = config.hidden_size, config.params_dtype, 10**6, case.job.vocabulary, batch, LONGEST
        older = [inference_wrapper_config.InferenceWrapperConfig(*sizes)]
    wrapper = gpt_inference_wrapper.GPTInferenceWrapper(model, *older, context)
    controller = text_generation_controller.TextGenerationController(wrapper, Digits())
    if case.engine != "dynamic":
        static = functools.partial(engines.StaticInferenceEngine, controller, batch)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _with_known(static, legacy=case.engine == "legacy", buffer_size_gb=0.01)
    if megatron_release() < (0, 16):
        wrapper.prep_model_for_inference(None)
    return _with_known(
        engines.DynamicInferenceEngine,
        controller=controller,
        context=context,
        termination_id=-1,
        enable_cuda_graph=True,
        random_seed=1,
        enable_chunked_prefill=case.context.get("enable_chunked_prefill", False),
    )


def ask(engine, case, **sampling):
    """For each prompt, the new tokens and their log-probabilities, if the release gives those."""
    from megatron.core.inference.sampling_params import SamplingParams

    settings = {"top_k": 1, "return_log_probs": True, **case.sampling, **sampling}
    if case.engine == "static" and megatron_release() >= (0, 17):
        settings["skip_prompt_log_probs"] = True  # It keeps only each request's last logits.
    prompts = [Digits().detokenize(prompt) for prompt in case.prompts]
    done = engine.generate(
        prompts=prompts,
        sampling_params=SamplingParams(num_tokens_to_generate=case.new_tokens, **settings),
    )
    done = [entry.merge() if hasattr(entry, "merge") else entry for entry in done]
    done.sort(key=lambda request: int(request.request_id))
    return [([int(t) for t in r.generated_tokens], _log_probs(r)) for r in done]


def _log_probs(request):
    if request.generated_log_probs is None or megatron_release() >= (0, 16):
        return request.generated_log_probs
    # The dynamic engine counts the first new token with the prompt.
    both = [*(request.prompt_log_probs or ()), *request.generated_log_probs]
    return both[-len(request.generated_tokens) :]


def generate_all(cases):
    return {name: ask(start_engine(case), case) for name, case in cases.items()}


@torch.no_grad()
def score_all(cases, answers):
    """On one rank and without a cache, the log-probabilities at each new token."""
    without = (
        "cache_mla_latents",
        "flash_decode",
        "sequence_parallel",
        "expert_model_parallel_size",
    )
    scores = {}
    for name, case in cases.items():
        config = {k: v for k, v in case.job.config.items() if k not in without}
        job = case.job.but(tp=1, pp=1, config=config)
        model, scores[name] = build(dataclasses.replace(case, job=job)), []
        for prompt, (tokens, _) in zip(case.prompts, answers[name], strict=True):
            ids = torch.tensor([prompt + tokens[:-1]], device=device())
            logits = model(ids, torch.arange(ids.shape[1], device=device())[None], None)
            scores[name].append(logits[0, len(prompt) - 1 :].float().log_softmax(-1))
    return scores


def assert_as_without_cache(case, answers, scores):
    tolerance = TOLERANCE[case.job.dtype]
    for (tokens, log_probs), expected in zip(answers, scores, strict=True):
        assert len(tokens) == case.new_tokens
        of_tokens = expected.gather(1, torch.tensor(tokens)[:, None])[:, 0]
        torch.testing.assert_close(of_tokens, expected.max(1).values, rtol=0, atol=tolerance)
        if log_probs is not None or release_of(installed_version()) >= (0, 16):
            torch.testing.assert_close(torch.tensor(log_probs), of_tokens, rtol=0, atol=tolerance)
