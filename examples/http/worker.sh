#!/usr/bin/env bash
# A worker in plain HTTP, as a model for any language: worker.sh SUBSCRIPTION COMMAND…
# The command gets each payload on its standard input, and must end within the lease.
set -uo pipefail
subscription=$1
shift

call() {
  curl -fsS -H "Authorization: Bearer ${ACKGATE_KEY:-}" -d "$2" "${@:3}" \
    "${ACKGATE_URL:-http://127.0.0.1:8080}/subscriptions/$subscription/$1"
}

while true; do
  message=$(call pull '{"max": 1}' | jq -c '.messages[]') || sleep 1
  [[ $message ]] || continue
  if "$@" < <(jq .payload <<<"$message"); then
    # An ack is safe to repeat, and a late one counts unless another worker has the message.
    call ack "$(jq '{leases: [{message_id, lease_id}]}' <<<"$message")" --retry 5 --retry-all-errors
  else
    # If a nack is lost, the lease runs out, which has the same effect.
    call nack "$(jq --arg error "exit code $?" '{message_id, lease_id, $error}' <<<"$message")"
  fi
  echo
done
