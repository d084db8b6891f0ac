#!/usr/bin/env bash
# A worker in plain HTTP, as a model for any language: worker.sh SUBSCRIPTION COMMAND…
# The command gets each payload on its standard input, and must end within the lease.
set -euo pipefail
subscription=$1
shift

# Each call is safe to repeat, so curl may try again while the gateway is away or busy.
call() {
  curl -fsS --retry 30 --retry-delay 1 --retry-connrefused -H "Authorization: Bearer ${ACKGATE_KEY:-}" \
    "${ACKGATE_URL:-http://127.0.0.1:8080}/subscriptions/$subscription/$1" -d "$2"
}

while true; do
  message=$(call pull '{"max": 1}' | jq -c '.messages[]')
  [[ $message ]] || continue
  if "$@" < <(jq .payload <<<"$message"); then
    call ack "$(jq '{message_ids: [.message_id]}' <<<"$message")" >/dev/null
  else
    # This is refused only if the lease has run out, which has the same effect.
    call nack "$(jq --arg error "exit code $?" '{message_id, attempt, $error}' <<<"$message")" >/dev/null || true
  fi
done
