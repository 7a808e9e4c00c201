"""SGLang's scheduler, driven a step at a time, with no server around it."""

import functools
import multiprocessing
from array import array

from engine_models import NoExperts
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.models import gpt_oss
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs

gpt_oss.GptOssSparseMoeBlock = NoExperts

DEFAULTS = {
    "attention_backend": "libattn",
    "device": "cpu",
    "dtype": "float32",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "context_length": 128,
    "max_total_tokens": 1024,
    "max_running_requests": 4,
    "chunked_prefill_size": 32,
    "enable_mixed_chunk": True,
}


def in_a_new_process(test):
    """SGLang keeps an engine's state in globals. A fork spares importing it again."""

    @functools.wraps(test)
    def forked(*args, **fixtures):
        child = multiprocessing.get_context("fork").Process(target=test, args=args, kwargs=fixtures)
        child.start()
        child.join(600)
        child.kill()
        assert child.exitcode == 0, "the test's process failed: see its stderr"

    return forked


class Engine:
    def __init__(self, model, **options):
        load_plugins()
        arguments = ServerArgs(model_path=str(model), **{**DEFAULTS, **options})
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        self.scheduler = Scheduler(arguments, PortArgs.init_new(arguments))
        self.runner = self.scheduler.tp_worker.model_runner
        self.modes = set()

    def submit(self, name, prompt, tokens):
        """Returns SGLang's request, which gathers its `output_ids`."""
        sampling = SamplingParams(temperature=0, max_new_tokens=tokens, ignore_eos=True)
        sampling.normalize(None)
        unused = "input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob"
        request = TokenizedGenerateReqInput(
            rid=name,
            input_ids=array("q", prompt),
            sampling_params=sampling,
            return_logprob=False,
            logprob_start_len=-1,
            top_logprobs_num=0,
            stream=False,
            **dict.fromkeys(unused),
        )
        self.scheduler.handle_generate_request(request)
        return self.scheduler.waiting_queue[-1]

    def step(self):
        """Tells whether there was work."""
        scheduler = self.scheduler
        plan = scheduler.get_next_batch_to_run(
            running_batch=scheduler.running_batch, last_batch=scheduler.last_batch
        )
        scheduler.running_batch, batch = plan.running_batch, plan.batch_to_run
        if batch:
            self.modes.add(batch.forward_mode.name)
            scheduler.process_batch_result(batch, scheduler.run_batch(batch))
        scheduler.last_batch = batch
        return bool(batch)

    def finish(self):
        while self.step():
            pass
