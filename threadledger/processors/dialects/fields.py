"""The fields that a dialect can populate. During corrections, a missing text field is '' and a missing count is 0."""

TOKEN_FIELDS = (
    "input_tokens",
    "cached_input_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "output_tokens",
    "reasoning_tokens",
    "input_audio_tokens",
    "output_audio_tokens",
)
COUNT_FIELDS = (*TOKEN_FIELDS, "total_tokens")
TEXT_FIELDS = (
    "thread",
    "user",
    "agent",
    "agent_version",
    "workflow",
    "workflow_version",
    "operation",
    "provider",
    "request_model",
    "response_model",
    "response_id",
    "service_tier",
    "cost",
    "tool",
    "tool_call_id",
    "error_type",
)

# The names of each field in free-form application metadata, in order of precedence.
METADATA_NAMES_BY_FIELD = {
    "thread": (
        *("thread_id", "threadId", "conversation_id", "conversationId"),
        *("session_id", "sessionId", "chat_id", "chatId"),
    ),
    "user": ("user_id", "userId"),
    "agent": ("lc_agent_name",),
    "agent_version": ("agent_version",),
    "workflow_version": ("workflow_version",),
    "provider": ("ls_provider",),
    "request_model": ("ls_model_name",),
    "tool_call_id": ("lc_tool_call_id",),
}
LANGGRAPH_METADATA_NAMES = ("langgraph_checkpoint_ns", "langgraph_node", "langgraph_step")
METADATA_NAMES = (*(name for names in METADATA_NAMES_BY_FIELD.values() for name in names), *LANGGRAPH_METADATA_NAMES)
