// Calls to the router. Paths are relative, so they hold under any prefix.

const TIMEOUT_MS = 5000;

// A GET, or with a body a POST. An error has a `status` if something answered.
async function call(path, body) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: key ? { authorization: `Bearer ${key}` } : {},
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.ok) return response.json();
  // A proxy's error is not JSON.
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The answer was ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

const describeError = (error) => (error.status ? error.message : "The router does not answer.");
