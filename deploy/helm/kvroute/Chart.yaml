apiVersion: v2
name: kvroute
description: A KV-cache-aware request router for LLM serving
type: application
# Both follow the version in pyproject.toml.
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
keywords: [llm, vllm, sglang, router, kv-cache]
