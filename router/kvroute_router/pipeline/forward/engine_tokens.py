from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens as EngineTokens
