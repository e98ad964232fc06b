from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_HOST: _ClassVar[Tier]
    TIER_DISK: _ClassVar[Tier]
    TIER_SHARED: _ClassVar[Tier]
TIER_HOST: Tier
TIER_DISK: Tier
TIER_SHARED: Tier

class Scope(_message.Message):
    __slots__ = ("model", "layout", "pages", "block_bytes", "block_tokens", "ranks", "salt", "adapter", "hash_bytes", "groups")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    HASH_BYTES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    layout: bytes
    pages: bytes
    block_bytes: int
    block_tokens: int
    ranks: int
    salt: bytes
    adapter: bytes
    hash_bytes: int
    groups: _containers.RepeatedCompositeFieldContainer[PageGroup]
    def __init__(self, model: _Optional[bytes] = ..., layout: _Optional[bytes] = ..., pages: _Optional[bytes] = ..., block_bytes: _Optional[int] = ..., block_tokens: _Optional[int] = ..., ranks: _Optional[int] = ..., salt: _Optional[bytes] = ..., adapter: _Optional[bytes] = ..., hash_bytes: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[PageGroup, _Mapping]]] = ...) -> None: ...

class PageGroup(_message.Message):
    __slots__ = ("name", "kind", "window_tokens", "pages", "block_bytes", "pieces")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    WINDOW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    kind: str
    window_tokens: int
    pages: bytes
    block_bytes: int
    pieces: int
    def __init__(self, name: _Optional[bytes] = ..., kind: _Optional[str] = ..., window_tokens: _Optional[int] = ..., pages: _Optional[bytes] = ..., block_bytes: _Optional[int] = ..., pieces: _Optional[int] = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("scope", "key", "start")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    scope: Scope
    key: bytes
    start: int
    def __init__(self, scope: _Optional[_Union[Scope, _Mapping]] = ..., key: _Optional[bytes] = ..., start: _Optional[int] = ...) -> None: ...

class Depths(_message.Message):
    __slots__ = ("in_host", "stored", "with_shared", "matched")
    IN_HOST_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    WITH_SHARED_FIELD_NUMBER: _ClassVar[int]
    MATCHED_FIELD_NUMBER: _ClassVar[int]
    in_host: int
    stored: int
    with_shared: int
    matched: int
    def __init__(self, in_host: _Optional[int] = ..., stored: _Optional[int] = ..., with_shared: _Optional[int] = ..., matched: _Optional[int] = ...) -> None: ...

class HelloRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("max_block_bytes", "flight_port", "page_groups", "clears", "call_sockets", "control")
    MAX_BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLIGHT_PORT_FIELD_NUMBER: _ClassVar[int]
    PAGE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    CLEARS_FIELD_NUMBER: _ClassVar[int]
    CALL_SOCKETS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    max_block_bytes: int
    flight_port: int
    page_groups: bool
    clears: bool
    call_sockets: bool
    control: bool
    def __init__(self, max_block_bytes: _Optional[int] = ..., flight_port: _Optional[int] = ..., page_groups: bool = ..., clears: bool = ..., call_sockets: bool = ..., control: bool = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("method", "request", "authorization")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    AUTHORIZATION_FIELD_NUMBER: _ClassVar[int]
    method: str
    request: bytes
    authorization: str
    def __init__(self, method: _Optional[str] = ..., request: _Optional[bytes] = ..., authorization: _Optional[str] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("code", "details", "reply")
    CODE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    code: int
    details: str
    reply: bytes
    def __init__(self, code: _Optional[int] = ..., details: _Optional[str] = ..., reply: _Optional[bytes] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ("prefixes", "local")
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    LOCAL_FIELD_NUMBER: _ClassVar[int]
    prefixes: _containers.RepeatedCompositeFieldContainer[Prefix]
    local: bool
    def __init__(self, prefixes: _Optional[_Iterable[_Union[Prefix, _Mapping]]] = ..., local: bool = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("depths",)
    DEPTHS_FIELD_NUMBER: _ClassVar[int]
    depths: _containers.RepeatedCompositeFieldContainer[Depths]
    def __init__(self, depths: _Optional[_Iterable[_Union[Depths, _Mapping]]] = ...) -> None: ...

class ExistsReply(_message.Message):
    __slots__ = ("stored",)
    STORED_FIELD_NUMBER: _ClassVar[int]
    stored: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, stored: _Optional[_Iterable[bool]] = ...) -> None: ...

class ResolveRequest(_message.Message):
    __slots__ = ("hashes", "rank", "parent")
    HASHES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    hashes: Prefix
    rank: int
    parent: bytes
    def __init__(self, hashes: _Optional[_Union[Prefix, _Mapping]] = ..., rank: _Optional[int] = ..., parent: _Optional[bytes] = ...) -> None: ...

class ResolveReply(_message.Message):
    __slots__ = ("key", "start")
    KEY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    start: int
    def __init__(self, key: _Optional[bytes] = ..., start: _Optional[int] = ...) -> None: ...

class BeginRequest(_message.Message):
    __slots__ = ("client", "prefix", "rank", "save", "wait_ms", "prompt_tokens", "hints", "clears_position")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    CLEARS_POSITION_FIELD_NUMBER: _ClassVar[int]
    client: bytes
    prefix: Prefix
    rank: int
    save: bool
    wait_ms: int
    prompt_tokens: int
    hints: SaveHints
    clears_position: int
    def __init__(self, client: _Optional[bytes] = ..., prefix: _Optional[_Union[Prefix, _Mapping]] = ..., rank: _Optional[int] = ..., save: bool = ..., wait_ms: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., hints: _Optional[_Union[SaveHints, _Mapping]] = ..., clears_position: _Optional[int] = ...) -> None: ...

class SaveHints(_message.Message):
    __slots__ = ("may_decline", "answer_tokens", "finish_reason")
    MAY_DECLINE_FIELD_NUMBER: _ClassVar[int]
    ANSWER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    may_decline: bool
    answer_tokens: int
    finish_reason: str
    def __init__(self, may_decline: bool = ..., answer_tokens: _Optional[int] = ..., finish_reason: _Optional[str] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("client", "id")
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    client: bytes
    id: bytes
    def __init__(self, client: _Optional[bytes] = ..., id: _Optional[bytes] = ...) -> None: ...

class AdvanceRequest(_message.Message):
    __slots__ = ("lease", "wait_ms", "without_stored")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_STORED_FIELD_NUMBER: _ClassVar[int]
    lease: Lease
    wait_ms: int
    without_stored: bool
    def __init__(self, lease: _Optional[_Union[Lease, _Mapping]] = ..., wait_ms: _Optional[int] = ..., without_stored: bool = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("lease_id", "start", "slots", "tier", "done", "stored", "missing_from")
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FROM_FIELD_NUMBER: _ClassVar[int]
    lease_id: bytes
    start: int
    slots: bytes
    tier: Tier
    done: bool
    stored: int
    missing_from: int
    def __init__(self, lease_id: _Optional[bytes] = ..., start: _Optional[int] = ..., slots: _Optional[bytes] = ..., tier: _Optional[_Union[Tier, str]] = ..., done: bool = ..., stored: _Optional[int] = ..., missing_from: _Optional[int] = ...) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("prefix", "prompt_tokens", "hit_tokens", "found_tokens", "declined", "age_s", "first_token_s", "prefill_s", "matched_tokens", "messages")
    class HitTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FOUND_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_S_FIELD_NUMBER: _ClassVar[int]
    PREFILL_S_FIELD_NUMBER: _ClassVar[int]
    MATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    prompt_tokens: int
    hit_tokens: _containers.ScalarMap[str, int]
    found_tokens: int
    declined: bool
    age_s: float
    first_token_s: float
    prefill_s: float
    matched_tokens: int
    messages: _containers.RepeatedCompositeFieldContainer[MessageStart]
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., prompt_tokens: _Optional[int] = ..., hit_tokens: _Optional[_Mapping[str, int]] = ..., found_tokens: _Optional[int] = ..., declined: bool = ..., age_s: _Optional[float] = ..., first_token_s: _Optional[float] = ..., prefill_s: _Optional[float] = ..., matched_tokens: _Optional[int] = ..., messages: _Optional[_Iterable[_Union[MessageStart, _Mapping]]] = ...) -> None: ...

class MessageStart(_message.Message):
    __slots__ = ("token", "role", "number")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    token: int
    role: str
    number: int
    def __init__(self, token: _Optional[int] = ..., role: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class Miss(_message.Message):
    __slots__ = ("tokens", "rewritten_at")
    class TokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    REWRITTEN_AT_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.ScalarMap[str, int]
    rewritten_at: int
    def __init__(self, tokens: _Optional[_Mapping[str, int]] = ..., rewritten_at: _Optional[int] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ("with_usage",)
    WITH_USAGE_FIELD_NUMBER: _ClassVar[int]
    with_usage: bool
    def __init__(self, with_usage: bool = ...) -> None: ...

class TierStats(_message.Message):
    __slots__ = ("capacity_bytes", "used_bytes", "reserved_bytes", "stored_blocks", "evicted_blocks", "expired_blocks", "declined_blocks")
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DECLINED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    capacity_bytes: int
    used_bytes: int
    reserved_bytes: int
    stored_blocks: int
    evicted_blocks: int
    expired_blocks: int
    declined_blocks: int
    def __init__(self, capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., reserved_bytes: _Optional[int] = ..., stored_blocks: _Optional[int] = ..., evicted_blocks: _Optional[int] = ..., expired_blocks: _Optional[int] = ..., declined_blocks: _Optional[int] = ...) -> None: ...

class Faults(_message.Message):
    __slots__ = ("damaged_blocks", "dropped_loads", "dropped_saves", "dropped_writes", "write_errors", "timeouts", "unaffordable_writes", "dropped_uploads", "shared_errors")
    DAMAGED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_LOADS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_SAVES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_WRITES_FIELD_NUMBER: _ClassVar[int]
    WRITE_ERRORS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUTS_FIELD_NUMBER: _ClassVar[int]
    UNAFFORDABLE_WRITES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_UPLOADS_FIELD_NUMBER: _ClassVar[int]
    SHARED_ERRORS_FIELD_NUMBER: _ClassVar[int]
    damaged_blocks: int
    dropped_loads: int
    dropped_saves: int
    dropped_writes: int
    write_errors: int
    timeouts: int
    unaffordable_writes: int
    dropped_uploads: int
    shared_errors: int
    def __init__(self, damaged_blocks: _Optional[int] = ..., dropped_loads: _Optional[int] = ..., dropped_saves: _Optional[int] = ..., dropped_writes: _Optional[int] = ..., write_errors: _Optional[int] = ..., timeouts: _Optional[int] = ..., unaffordable_writes: _Optional[int] = ..., dropped_uploads: _Optional[int] = ..., shared_errors: _Optional[int] = ...) -> None: ...

class StatsReply(_message.Message):
    __slots__ = ("host", "disk", "pins", "faults", "disk_problem", "shared_problem", "state_problem", "tenants", "models")
    HOST_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    DISK_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SHARED_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    STATE_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    host: TierStats
    disk: TierStats
    pins: int
    faults: Faults
    disk_problem: str
    shared_problem: str
    state_problem: str
    tenants: _containers.RepeatedCompositeFieldContainer[UsageRow]
    models: _containers.RepeatedCompositeFieldContainer[UsageRow]
    def __init__(self, host: _Optional[_Union[TierStats, _Mapping]] = ..., disk: _Optional[_Union[TierStats, _Mapping]] = ..., pins: _Optional[int] = ..., faults: _Optional[_Union[Faults, _Mapping]] = ..., disk_problem: _Optional[str] = ..., shared_problem: _Optional[str] = ..., state_problem: _Optional[str] = ..., tenants: _Optional[_Iterable[_Union[UsageRow, _Mapping]]] = ..., models: _Optional[_Iterable[_Union[UsageRow, _Mapping]]] = ...) -> None: ...

class UsageRow(_message.Message):
    __slots__ = ("name", "label", "is_named", "bytes", "bytes_by_tier", "requests", "prompt_tokens", "hit_tokens", "miss_tokens")
    class BytesByTierEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class HitTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MissTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    IS_NAMED_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    BYTES_BY_TIER_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISS_TOKENS_FIELD_NUMBER: _ClassVar[int]
    name: bytes
    label: bytes
    is_named: bool
    bytes: int
    bytes_by_tier: _containers.ScalarMap[str, int]
    requests: int
    prompt_tokens: int
    hit_tokens: _containers.ScalarMap[str, int]
    miss_tokens: _containers.ScalarMap[str, int]
    def __init__(self, name: _Optional[bytes] = ..., label: _Optional[bytes] = ..., is_named: bool = ..., bytes: _Optional[int] = ..., bytes_by_tier: _Optional[_Mapping[str, int]] = ..., requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., hit_tokens: _Optional[_Mapping[str, int]] = ..., miss_tokens: _Optional[_Mapping[str, int]] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("model", "salt")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    salt: bytes
    def __init__(self, model: _Optional[bytes] = ..., salt: _Optional[bytes] = ...) -> None: ...

class ClearReply(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class ClearsRequest(_message.Message):
    __slots__ = ("position", "exact")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    position: int
    exact: bool
    def __init__(self, position: _Optional[int] = ..., exact: bool = ...) -> None: ...

class ClearsReply(_message.Message):
    __slots__ = ("clears", "position", "logged")
    CLEARS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGGED_FIELD_NUMBER: _ClassVar[int]
    clears: _containers.RepeatedCompositeFieldContainer[ClearRequest]
    position: int
    logged: _containers.RepeatedCompositeFieldContainer[LoggedClear]
    def __init__(self, clears: _Optional[_Iterable[_Union[ClearRequest, _Mapping]]] = ..., position: _Optional[int] = ..., logged: _Optional[_Iterable[_Union[LoggedClear, _Mapping]]] = ...) -> None: ...

class LoggedClear(_message.Message):
    __slots__ = ("model", "salt", "adapter", "conversation")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    salt: bytes
    adapter: bytes
    conversation: Conversation
    def __init__(self, model: _Optional[bytes] = ..., salt: _Optional[bytes] = ..., adapter: _Optional[bytes] = ..., conversation: _Optional[_Union[Conversation, _Mapping]] = ...) -> None: ...

class Conversation(_message.Message):
    __slots__ = ("block_tokens", "tokens", "kept_tokens", "nonce", "digests")
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    block_tokens: int
    tokens: int
    kept_tokens: int
    nonce: bytes
    digests: bytes
    def __init__(self, block_tokens: _Optional[int] = ..., tokens: _Optional[int] = ..., kept_tokens: _Optional[int] = ..., nonce: _Optional[bytes] = ..., digests: _Optional[bytes] = ...) -> None: ...

class RetainRequest(_message.Message):
    __slots__ = ("prefix", "seconds", "label", "prompt_tokens", "clears_position")
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CLEARS_POSITION_FIELD_NUMBER: _ClassVar[int]
    prefix: Prefix
    seconds: float
    label: str
    prompt_tokens: int
    clears_position: int
    def __init__(self, prefix: _Optional[_Union[Prefix, _Mapping]] = ..., seconds: _Optional[float] = ..., label: _Optional[str] = ..., prompt_tokens: _Optional[int] = ..., clears_position: _Optional[int] = ...) -> None: ...

class RetainReply(_message.Message):
    __slots__ = ("blocks", "retained_blocks", "refusal")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RETAINED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    retained_blocks: int
    refusal: str
    def __init__(self, blocks: _Optional[int] = ..., retained_blocks: _Optional[int] = ..., refusal: _Optional[str] = ...) -> None: ...

class UnpinRequest(_message.Message):
    __slots__ = ("label", "model", "salt")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    label: str
    model: bytes
    salt: bytes
    def __init__(self, label: _Optional[str] = ..., model: _Optional[bytes] = ..., salt: _Optional[bytes] = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ("pins", "tokens")
    PINS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    pins: int
    tokens: int
    def __init__(self, pins: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...

class PinsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PinsReply(_message.Message):
    __slots__ = ("pins",)
    PINS_FIELD_NUMBER: _ClassVar[int]
    pins: _containers.RepeatedCompositeFieldContainer[PinnedPrefix]
    def __init__(self, pins: _Optional[_Iterable[_Union[PinnedPrefix, _Mapping]]] = ...) -> None: ...

class PinnedPrefix(_message.Message):
    __slots__ = ("label", "model", "model_id", "tenant", "tenant_label", "user", "tokens", "stored_tokens", "bytes", "until")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TENANT_LABEL_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    label: str
    model: bytes
    model_id: bytes
    tenant: str
    tenant_label: str
    user: str
    tokens: int
    stored_tokens: int
    bytes: int
    until: float
    def __init__(self, label: _Optional[str] = ..., model: _Optional[bytes] = ..., model_id: _Optional[bytes] = ..., tenant: _Optional[str] = ..., tenant_label: _Optional[str] = ..., user: _Optional[str] = ..., tokens: _Optional[int] = ..., stored_tokens: _Optional[int] = ..., bytes: _Optional[int] = ..., until: _Optional[float] = ...) -> None: ...

class ForgetRequest(_message.Message):
    __slots__ = ("scope", "tokens", "prompt_tokens", "end_token")
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    END_TOKEN_FIELD_NUMBER: _ClassVar[int]
    scope: Scope
    tokens: bytes
    prompt_tokens: _containers.RepeatedScalarFieldContainer[int]
    end_token: int
    def __init__(self, scope: _Optional[_Union[Scope, _Mapping]] = ..., tokens: _Optional[bytes] = ..., prompt_tokens: _Optional[_Iterable[int]] = ..., end_token: _Optional[int] = ...) -> None: ...

class ClearNamedRequest(_message.Message):
    __slots__ = ("model", "salt", "tenant")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    salt: bytes
    tenant: bytes
    def __init__(self, model: _Optional[bytes] = ..., salt: _Optional[bytes] = ..., tenant: _Optional[bytes] = ...) -> None: ...

class Removed(_message.Message):
    __slots__ = ("blocks", "pins", "kept_tokens", "matched", "is_partial")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PINS_FIELD_NUMBER: _ClassVar[int]
    KEPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MATCHED_FIELD_NUMBER: _ClassVar[int]
    IS_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    pins: int
    kept_tokens: int
    matched: _containers.RepeatedScalarFieldContainer[bytes]
    is_partial: bool
    def __init__(self, blocks: _Optional[int] = ..., pins: _Optional[int] = ..., kept_tokens: _Optional[int] = ..., matched: _Optional[_Iterable[bytes]] = ..., is_partial: bool = ...) -> None: ...

class NamesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AddNamesReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class KnownNames(_message.Message):
    __slots__ = ("models", "tenants")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[KnownModel]
    tenants: _containers.RepeatedCompositeFieldContainer[KnownTenant]
    def __init__(self, models: _Optional[_Iterable[_Union[KnownModel, _Mapping]]] = ..., tenants: _Optional[_Iterable[_Union[KnownTenant, _Mapping]]] = ...) -> None: ...

class KnownModel(_message.Message):
    __slots__ = ("model", "names", "tokenizer", "lookahead_tokens", "by_key", "identities", "hash_bytes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    LOOKAHEAD_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BY_KEY_FIELD_NUMBER: _ClassVar[int]
    IDENTITIES_FIELD_NUMBER: _ClassVar[int]
    HASH_BYTES_FIELD_NUMBER: _ClassVar[int]
    model: bytes
    names: _containers.RepeatedScalarFieldContainer[bytes]
    tokenizer: bytes
    lookahead_tokens: int
    by_key: bool
    identities: _containers.RepeatedCompositeFieldContainer[Scope]
    hash_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, model: _Optional[bytes] = ..., names: _Optional[_Iterable[bytes]] = ..., tokenizer: _Optional[bytes] = ..., lookahead_tokens: _Optional[int] = ..., by_key: bool = ..., identities: _Optional[_Iterable[_Union[Scope, _Mapping]]] = ..., hash_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class KnownTenant(_message.Message):
    __slots__ = ("salt", "is_named", "users")
    SALT_FIELD_NUMBER: _ClassVar[int]
    IS_NAMED_FIELD_NUMBER: _ClassVar[int]
    USERS_FIELD_NUMBER: _ClassVar[int]
    salt: bytes
    is_named: bool
    users: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, salt: _Optional[bytes] = ..., is_named: bool = ..., users: _Optional[_Iterable[bytes]] = ...) -> None: ...
