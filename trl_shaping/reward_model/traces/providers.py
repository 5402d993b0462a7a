"""Getting one provider's replies, without asking again for any that is saved."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm.auto import tqdm

from ..._utils.errors import InputError, printable
from ..._utils.names import call_with
from ..._utils.plain import as_plain
from ...runs.journal import Journal
from ...sampling import LocalModel, Request
from ...sampling.endpoint import Endpoint, NoReplyError
from ...sampling.replies import Reply
from .trace_file import TraceFile

logger = logging.getLogger(__name__)

Provider = Endpoint | LocalModel | TraceFile
# An endpoint is tried on several questions, because one failure may be the fault of its question.
_PROBES = 3
_PROVIDERS: dict[str, type[Provider]] = {"base_url": Endpoint, "model_name_or_path": LocalModel, "file": TraceFile}


def build_provider(role: str, entry: object) -> tuple[str, Provider]:
    """A config entry's name and provider. No message here shows the entry's values, in case one is a key."""
    if isinstance(entry, Mapping) and "api_key" in entry:
        raise InputError(f"{role}: put the key in an environment variable, and name that variable in api_key_env.")
    # This turns a path into text.
    entry = as_plain(entry)
    kinds = [kind for key, kind in _PROVIDERS.items() if isinstance(entry, Mapping) and isinstance(entry.get(key), str)]
    if not isinstance(entry, Mapping) or len(kinds) != 1:
        keys = f", but has {', '.join(map(str, entry))}" if isinstance(entry, Mapping) else ""
        raise InputError(f"{role} must be a mapping with one of base_url, model_name_or_path and file{keys}.")
    try:
        settings = {key: value for key, value in entry.items() if key != "name"}
        provider: Provider = call_with(kinds[0].__name__, kinds[0], settings)
    except InputError as error:
        raise InputError(f"{role}: {error}") from error
    return str(entry.get("name") or provider.default_name), provider


class Inquiry:
    """The requests to one provider. Creating it checks all that can be checked without asking the provider anything."""

    def __init__(
        self, name: str, provider: Provider, requests: list[Request], log: Path, retry_unusable: bool, **settings: str
    ) -> None:
        self.name = name
        self.provider = provider
        self.requests = requests
        # Each error is kept under its request's key.
        self.errors: dict[str, str] = {}
        self._retry_unusable = retry_unusable
        self._failures_in_a_row = 0
        self._probed: set[str] = set()
        self.gave_up_on: str | None = None
        self._from_file: dict[str, list[Reply]] = {}
        if isinstance(provider, TraceFile):
            self.requests = [request for request in requests if request.draw == 0]
            questions = [request.question for request in self.requests]
            self._from_file = dict(zip(questions, provider.replies(questions), strict=True))
        else:
            self._log = Journal(log, provider.settings | settings, Reply._fields, optional=["model"])
            if self.pending():
                provider.prepare()

    def replies(self, request: Request) -> list[Reply]:
        if isinstance(self.provider, TraceFile):
            return self._from_file[request.question]
        record = self._log.get(request.key)
        # A journal from commit 057f4c0 may hold a provider's failure as a reply.
        return [] if record is None or record["finish_reason"] == "error" else [Reply(**record)]

    def traces(self) -> dict[str, list[str]]:
        """The usable traces, for the questions that have any."""
        traces: dict[str, list[str]] = {}
        for request in self.requests:
            for reply in self.replies(request):
                if reply.problem is None:
                    traces.setdefault(request.question, []).append(reply.trace)
        return traces

    def pending(self) -> list[Request]:
        if isinstance(self.provider, TraceFile):
            return []
        pending = []
        for request in self.requests:
            replies = self.replies(request)
            is_wanted = not replies or (self._retry_unusable and replies[0].problem)
            if is_wanted and request.key not in self._probed:
                pending.append(request)
        return pending

    def sample(self, model: LocalModel) -> None:
        pending = self.pending()
        with tqdm(desc=self.name, total=len(pending), unit="trace", disable=not pending) as progress:
            for batch in model.sample(pending):
                self._log.save(*(_record(request, Reply(text, finish_reason=end)) for request, (text, end) in batch))
                progress.update(len(batch))
        model.unload()

    def probe(self, endpoint: Endpoint) -> None:
        """Asks one question at a time until one is answered, and raises if the endpoint seems not to work."""
        pending = self.pending()
        for request in pending[:_PROBES]:
            self.ask(endpoint, request)
            self._probed.add(request.key)
            if request.key not in self.errors:
                replies = self.replies(request)
                if replies:
                    print(f"{self.name} is answered by {printable(replies[0].model or 'a model that gives no name')}")
                return
        has_ever_answered = any(map(self.replies, self.requests))
        if not has_ever_answered or (self._failures_in_a_row >= _PROBES and len(pending) > _PROBES):
            raise InputError(
                f"{self.name} did not answer a trial call, so no provider was asked for the rest. "
                f"{list(self.errors.values())[-1]}"
            )

    def ask(self, endpoint: Endpoint, request: Request) -> None:
        if self._failures_in_a_row >= endpoint.max_failures:
            self.gave_up_on = self.gave_up_on or list(self.errors.values())[-1]
        if self.gave_up_on:
            return
        try:
            self._log.save(_record(request, endpoint.ask(request)))
            self._failures_in_a_row = 0
        except NoReplyError as error:
            if not self.errors:
                logger.warning("%s gave no reply to a request. %s", self.name, error)
            self.errors[request.key] = str(error)
            self._failures_in_a_row += error.blames_server


def _record(request: Request, reply: Reply) -> dict[str, object]:
    return {"key": request.key, "question": request.question, **reply._asdict()}


def run_inquiries(inquiries: Sequence[Inquiry]) -> None:
    """Samples the local models one by one, tries each endpoint, and then asks all endpoints at once."""
    for inquiry in inquiries:
        if isinstance(inquiry.provider, LocalModel):
            inquiry.sample(inquiry.provider)
    endpoints = [
        (inquiry, inquiry.provider)
        for inquiry in inquiries
        if isinstance(inquiry.provider, Endpoint) and inquiry.pending()
    ]
    for inquiry, endpoint in endpoints:
        inquiry.probe(endpoint)
    pools = [ThreadPoolExecutor(endpoint.max_concurrency) for _, endpoint in endpoints]
    try:
        calls = []
        for pool, (inquiry, endpoint) in zip(pools, endpoints, strict=True):
            calls += [pool.submit(inquiry.ask, endpoint, request) for request in inquiry.pending()]
        names = ", ".join(inquiry.name for inquiry, _ in endpoints)
        for call in tqdm(as_completed(calls), names, len(calls), unit="call", disable=not calls):
            call.result()
    except BaseException:
        for pool, (_, endpoint) in zip(pools, endpoints, strict=True):
            pool.shutdown(wait=False, cancel_futures=True)
            endpoint.stop_retrying()
        logger.warning("Stopping once the calls that are under way are saved.")
        raise
    finally:
        for pool in pools:
            pool.shutdown()
    for inquiry in inquiries:
        if inquiry.gave_up_on:
            raise InputError(
                f"Gave up on {inquiry.name}, which keeps failing. {inquiry.gave_up_on}\n"
                "All replies so far are saved, and the same command asks only for the rest."
            )
