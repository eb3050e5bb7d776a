from google.protobuf import struct_pb2 as _struct_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobSpec(_message.Message):
    __slots__ = ("model", "model_revision", "dtype", "load_in_4bit", "dataset", "eval", "rewards", "lora", "output_dir", "seed", "run_name", "allow_changes", "method", "teacher", "max_steps", "num_train_epochs", "prompts_per_step", "num_generations", "shuffle_dataset", "max_staleness", "max_prompt_length", "chat_template_kwargs", "min_pixels", "max_pixels", "chat_template", "chat_template_text", "max_completion_length", "temperature", "top_p", "top_k", "stop_strings", "tools", "environment", "agent", "max_tool_calling_iterations", "tool_schemas", "loss_type", "beta", "use_bias_correction_kl", "epsilon", "epsilon_high", "delta", "importance_sampling_level", "ratio_baseline", "importance_cap", "num_iterations", "scale_rewards", "mask_truncated_completions", "dynamic_sampling", "dynamic_sampling_rounds", "sapo_temperature_pos", "sapo_temperature_neg", "assistant_only_loss", "routing_replay", "learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "micro_batch_tokens", "gradient_checkpointing", "kv_cache_tokens", "kv_cache_dtype", "max_decode_batch", "tensor_parallel_size", "save_steps", "save_total_limit", "load_best_model_at_end", "log_completions", "metric_for_best_model", "report_to", "benchmark")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_REVISION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LOAD_IN_4BIT_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    EVAL_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_DIR_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RUN_NAME_FIELD_NUMBER: _ClassVar[int]
    ALLOW_CHANGES_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    TEACHER_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    NUM_TRAIN_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_PER_STEP_FIELD_NUMBER: _ClassVar[int]
    NUM_GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_DATASET_FIELD_NUMBER: _ClassVar[int]
    MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
    MAX_PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    MIN_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_TEXT_FIELD_NUMBER: _ClassVar[int]
    MAX_COMPLETION_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOOL_CALLING_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    TOOL_SCHEMAS_FIELD_NUMBER: _ClassVar[int]
    LOSS_TYPE_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    USE_BIAS_CORRECTION_KL_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    EPSILON_HIGH_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    IMPORTANCE_SAMPLING_LEVEL_FIELD_NUMBER: _ClassVar[int]
    RATIO_BASELINE_FIELD_NUMBER: _ClassVar[int]
    IMPORTANCE_CAP_FIELD_NUMBER: _ClassVar[int]
    NUM_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    SCALE_REWARDS_FIELD_NUMBER: _ClassVar[int]
    MASK_TRUNCATED_COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_SAMPLING_ROUNDS_FIELD_NUMBER: _ClassVar[int]
    SAPO_TEMPERATURE_POS_FIELD_NUMBER: _ClassVar[int]
    SAPO_TEMPERATURE_NEG_FIELD_NUMBER: _ClassVar[int]
    ASSISTANT_ONLY_LOSS_FIELD_NUMBER: _ClassVar[int]
    ROUTING_REPLAY_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    LR_SCHEDULER_TYPE_FIELD_NUMBER: _ClassVar[int]
    WARMUP_STEPS_FIELD_NUMBER: _ClassVar[int]
    WARMUP_RATIO_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    ADAM_BETA1_FIELD_NUMBER: _ClassVar[int]
    ADAM_BETA2_FIELD_NUMBER: _ClassVar[int]
    ADAM_EPSILON_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_CHECKPOINTING_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    MAX_DECODE_BATCH_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    SAVE_STEPS_FIELD_NUMBER: _ClassVar[int]
    SAVE_TOTAL_LIMIT_FIELD_NUMBER: _ClassVar[int]
    LOAD_BEST_MODEL_AT_END_FIELD_NUMBER: _ClassVar[int]
    LOG_COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    METRIC_FOR_BEST_MODEL_FIELD_NUMBER: _ClassVar[int]
    REPORT_TO_FIELD_NUMBER: _ClassVar[int]
    BENCHMARK_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_revision: str
    dtype: str
    load_in_4bit: bool
    dataset: DatasetSpec
    eval: EvalSpec
    rewards: _containers.RepeatedCompositeFieldContainer[RewardSpec]
    lora: LoraSpec
    output_dir: str
    seed: int
    run_name: str
    allow_changes: _containers.RepeatedScalarFieldContainer[str]
    method: str
    teacher: TeacherSpec
    max_steps: int
    num_train_epochs: float
    prompts_per_step: int
    num_generations: int
    shuffle_dataset: bool
    max_staleness: int
    max_prompt_length: int
    chat_template_kwargs: _struct_pb2.Struct
    min_pixels: int
    max_pixels: int
    chat_template: str
    chat_template_text: str
    max_completion_length: int
    temperature: float
    top_p: float
    top_k: int
    stop_strings: _containers.RepeatedScalarFieldContainer[str]
    tools: _containers.RepeatedScalarFieldContainer[str]
    environment: EnvironmentSpec
    agent: AgentSpec
    max_tool_calling_iterations: int
    tool_schemas: str
    loss_type: str
    beta: float
    use_bias_correction_kl: bool
    epsilon: float
    epsilon_high: float
    delta: float
    importance_sampling_level: str
    ratio_baseline: str
    importance_cap: float
    num_iterations: int
    scale_rewards: str
    mask_truncated_completions: bool
    dynamic_sampling: bool
    dynamic_sampling_rounds: int
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    assistant_only_loss: bool
    routing_replay: bool
    learning_rate: float
    lr_scheduler_type: str
    warmup_steps: int
    warmup_ratio: float
    weight_decay: float
    max_grad_norm: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    micro_batch_tokens: int
    gradient_checkpointing: bool
    kv_cache_tokens: int
    kv_cache_dtype: str
    max_decode_batch: int
    tensor_parallel_size: int
    save_steps: int
    save_total_limit: int
    load_best_model_at_end: bool
    log_completions: bool
    metric_for_best_model: str
    report_to: _containers.RepeatedScalarFieldContainer[str]
    benchmark: BenchmarkSpec
    def __init__(self, model: _Optional[str] = ..., model_revision: _Optional[str] = ..., dtype: _Optional[str] = ..., load_in_4bit: _Optional[bool] = ..., dataset: _Optional[_Union[DatasetSpec, _Mapping]] = ..., eval: _Optional[_Union[EvalSpec, _Mapping]] = ..., rewards: _Optional[_Iterable[_Union[RewardSpec, _Mapping]]] = ..., lora: _Optional[_Union[LoraSpec, _Mapping]] = ..., output_dir: _Optional[str] = ..., seed: _Optional[int] = ..., run_name: _Optional[str] = ..., allow_changes: _Optional[_Iterable[str]] = ..., method: _Optional[str] = ..., teacher: _Optional[_Union[TeacherSpec, _Mapping]] = ..., max_steps: _Optional[int] = ..., num_train_epochs: _Optional[float] = ..., prompts_per_step: _Optional[int] = ..., num_generations: _Optional[int] = ..., shuffle_dataset: _Optional[bool] = ..., max_staleness: _Optional[int] = ..., max_prompt_length: _Optional[int] = ..., chat_template_kwargs: _Optional[_Union[_struct_pb2.Struct, _Mapping]] = ..., min_pixels: _Optional[int] = ..., max_pixels: _Optional[int] = ..., chat_template: _Optional[str] = ..., chat_template_text: _Optional[str] = ..., max_completion_length: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., stop_strings: _Optional[_Iterable[str]] = ..., tools: _Optional[_Iterable[str]] = ..., environment: _Optional[_Union[EnvironmentSpec, _Mapping]] = ..., agent: _Optional[_Union[AgentSpec, _Mapping]] = ..., max_tool_calling_iterations: _Optional[int] = ..., tool_schemas: _Optional[str] = ..., loss_type: _Optional[str] = ..., beta: _Optional[float] = ..., use_bias_correction_kl: _Optional[bool] = ..., epsilon: _Optional[float] = ..., epsilon_high: _Optional[float] = ..., delta: _Optional[float] = ..., importance_sampling_level: _Optional[str] = ..., ratio_baseline: _Optional[str] = ..., importance_cap: _Optional[float] = ..., num_iterations: _Optional[int] = ..., scale_rewards: _Optional[str] = ..., mask_truncated_completions: _Optional[bool] = ..., dynamic_sampling: _Optional[bool] = ..., dynamic_sampling_rounds: _Optional[int] = ..., sapo_temperature_pos: _Optional[float] = ..., sapo_temperature_neg: _Optional[float] = ..., assistant_only_loss: _Optional[bool] = ..., routing_replay: _Optional[bool] = ..., learning_rate: _Optional[float] = ..., lr_scheduler_type: _Optional[str] = ..., warmup_steps: _Optional[int] = ..., warmup_ratio: _Optional[float] = ..., weight_decay: _Optional[float] = ..., max_grad_norm: _Optional[float] = ..., adam_beta1: _Optional[float] = ..., adam_beta2: _Optional[float] = ..., adam_epsilon: _Optional[float] = ..., micro_batch_tokens: _Optional[int] = ..., gradient_checkpointing: _Optional[bool] = ..., kv_cache_tokens: _Optional[int] = ..., kv_cache_dtype: _Optional[str] = ..., max_decode_batch: _Optional[int] = ..., tensor_parallel_size: _Optional[int] = ..., save_steps: _Optional[int] = ..., save_total_limit: _Optional[int] = ..., load_best_model_at_end: _Optional[bool] = ..., log_completions: _Optional[bool] = ..., metric_for_best_model: _Optional[str] = ..., report_to: _Optional[_Iterable[str]] = ..., benchmark: _Optional[_Union[BenchmarkSpec, _Mapping]] = ...) -> None: ...

class DatasetSpec(_message.Message):
    __slots__ = ("path", "prompt_column", "system_prompt", "on_bad_row", "split", "completion_column", "name", "revision", "prompt_template")
    PATH_FIELD_NUMBER: _ClassVar[int]
    PROMPT_COLUMN_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_PROMPT_FIELD_NUMBER: _ClassVar[int]
    ON_BAD_ROW_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_COLUMN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[str]
    prompt_column: str
    system_prompt: str
    on_bad_row: str
    split: str
    completion_column: str
    name: str
    revision: str
    prompt_template: str
    def __init__(self, path: _Optional[_Iterable[str]] = ..., prompt_column: _Optional[str] = ..., system_prompt: _Optional[str] = ..., on_bad_row: _Optional[str] = ..., split: _Optional[str] = ..., completion_column: _Optional[str] = ..., name: _Optional[str] = ..., revision: _Optional[str] = ..., prompt_template: _Optional[str] = ...) -> None: ...

class TeacherSpec(_message.Message):
    __slots__ = ("model", "model_revision", "adapter", "coefficient")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODEL_REVISION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    COEFFICIENT_FIELD_NUMBER: _ClassVar[int]
    model: str
    model_revision: str
    adapter: str
    coefficient: float
    def __init__(self, model: _Optional[str] = ..., model_revision: _Optional[str] = ..., adapter: _Optional[str] = ..., coefficient: _Optional[float] = ...) -> None: ...

class EnvironmentSpec(_message.Message):
    __slots__ = ("python", "grpc", "timeout_seconds", "processes", "tls", "token_env", "token", "tls_certificate", "max_concurrency")
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    GRPC_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ENV_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TLS_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    python: str
    grpc: str
    timeout_seconds: float
    processes: int
    tls: bool
    token_env: str
    token: str
    tls_certificate: str
    max_concurrency: int
    def __init__(self, python: _Optional[str] = ..., grpc: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., processes: _Optional[int] = ..., tls: _Optional[bool] = ..., token_env: _Optional[str] = ..., token: _Optional[str] = ..., tls_certificate: _Optional[str] = ..., max_concurrency: _Optional[int] = ...) -> None: ...

class AgentSpec(_message.Message):
    __slots__ = ("python", "timeout_seconds", "processes")
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    python: str
    timeout_seconds: float
    processes: int
    def __init__(self, python: _Optional[str] = ..., timeout_seconds: _Optional[float] = ..., processes: _Optional[int] = ...) -> None: ...

class EvalSpec(_message.Message):
    __slots__ = ("path", "split", "every_steps", "max_rows", "num_generations", "temperature", "top_p", "top_k", "max_completion_length", "pass_at_k", "pass_threshold", "name", "revision")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    EVERY_STEPS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    NUM_GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MAX_COMPLETION_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PASS_AT_K_FIELD_NUMBER: _ClassVar[int]
    PASS_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[str]
    split: str
    every_steps: int
    max_rows: int
    num_generations: int
    temperature: float
    top_p: float
    top_k: int
    max_completion_length: int
    pass_at_k: _containers.RepeatedScalarFieldContainer[int]
    pass_threshold: float
    name: str
    revision: str
    def __init__(self, path: _Optional[_Iterable[str]] = ..., split: _Optional[str] = ..., every_steps: _Optional[int] = ..., max_rows: _Optional[int] = ..., num_generations: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., max_completion_length: _Optional[int] = ..., pass_at_k: _Optional[_Iterable[int]] = ..., pass_threshold: _Optional[float] = ..., name: _Optional[str] = ..., revision: _Optional[str] = ...) -> None: ...

class RewardSpec(_message.Message):
    __slots__ = ("builtin", "python", "grpc", "http", "episode", "name", "weight", "column", "pattern", "soft_punish_cache", "timeout_seconds", "max_retries", "max_concurrency", "processes", "send_images", "tls", "token_env", "token", "tls_certificate")
    BUILTIN_FIELD_NUMBER: _ClassVar[int]
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    GRPC_FIELD_NUMBER: _ClassVar[int]
    HTTP_FIELD_NUMBER: _ClassVar[int]
    EPISODE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    SOFT_PUNISH_CACHE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_RETRIES_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENCY_FIELD_NUMBER: _ClassVar[int]
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    SEND_IMAGES_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ENV_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TLS_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    builtin: str
    python: str
    grpc: str
    http: str
    episode: bool
    name: str
    weight: float
    column: str
    pattern: str
    soft_punish_cache: int
    timeout_seconds: float
    max_retries: int
    max_concurrency: int
    processes: int
    send_images: bool
    tls: bool
    token_env: str
    token: str
    tls_certificate: str
    def __init__(self, builtin: _Optional[str] = ..., python: _Optional[str] = ..., grpc: _Optional[str] = ..., http: _Optional[str] = ..., episode: _Optional[bool] = ..., name: _Optional[str] = ..., weight: _Optional[float] = ..., column: _Optional[str] = ..., pattern: _Optional[str] = ..., soft_punish_cache: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., max_retries: _Optional[int] = ..., max_concurrency: _Optional[int] = ..., processes: _Optional[int] = ..., send_images: _Optional[bool] = ..., tls: _Optional[bool] = ..., token_env: _Optional[str] = ..., token: _Optional[str] = ..., tls_certificate: _Optional[str] = ...) -> None: ...

class LoraSpec(_message.Message):
    __slots__ = ("r", "lora_alpha", "lora_dropout", "target_modules", "use_rslora", "init_from", "allow_other_base")
    R_FIELD_NUMBER: _ClassVar[int]
    LORA_ALPHA_FIELD_NUMBER: _ClassVar[int]
    LORA_DROPOUT_FIELD_NUMBER: _ClassVar[int]
    TARGET_MODULES_FIELD_NUMBER: _ClassVar[int]
    USE_RSLORA_FIELD_NUMBER: _ClassVar[int]
    INIT_FROM_FIELD_NUMBER: _ClassVar[int]
    ALLOW_OTHER_BASE_FIELD_NUMBER: _ClassVar[int]
    r: int
    lora_alpha: float
    lora_dropout: float
    target_modules: _containers.RepeatedScalarFieldContainer[str]
    use_rslora: bool
    init_from: str
    allow_other_base: bool
    def __init__(self, r: _Optional[int] = ..., lora_alpha: _Optional[float] = ..., lora_dropout: _Optional[float] = ..., target_modules: _Optional[_Iterable[str]] = ..., use_rslora: _Optional[bool] = ..., init_from: _Optional[str] = ..., allow_other_base: _Optional[bool] = ...) -> None: ...

class BenchmarkSpec(_message.Message):
    __slots__ = ("random_weights", "completion_lengths")
    RANDOM_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    random_weights: bool
    completion_lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, random_weights: _Optional[bool] = ..., completion_lengths: _Optional[_Iterable[int]] = ...) -> None: ...
