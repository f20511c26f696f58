"""The routes that a model answers. A request names its API by one of these, whichever input it came by."""

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
MESSAGES, COUNT_TOKENS, RESPONSES = "/v1/messages", "/v1/messages/count_tokens", "/v1/responses"
GENERATE = "/generate"
# Only outside engines serve these. No other route is passed on to them, and none of these controls one.
OUTSIDE_ONLY = (
    *(MESSAGES, COUNT_TOKENS, RESPONSES, GENERATE),
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify", "/v1/classify"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"),
)
