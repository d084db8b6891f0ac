"""Prints, as JSON, the headers that a provider's own library signs a body with."""

import json
import sys
from datetime import UTC, datetime

provider, secret, body, timestamp = sys.argv[1:]
if provider == "stripe":
    import stripe

    signature = stripe.WebhookSignature.generate_signature_header(body, secret, int(timestamp))
    headers = {"stripe-signature": signature + ",v0=00"}
elif provider == "slack":
    from slack_sdk.signature import SignatureVerifier

    signature = SignatureVerifier(secret).generate_signature(timestamp=timestamp, body=body)
    headers = {"x-slack-signature": signature, "x-slack-request-timestamp": timestamp}
elif provider == "paddle":
    from paddle_billing.Notifications import PaddleSignature, Secret

    mac = PaddleSignature.calculate_hmac(secret, f"{timestamp}:{body}".encode())
    headers = {"paddle-signature": f"ts={timestamp};h1=00;h1={mac.hexdigest()}"}
    assert PaddleSignature().verify(headers["paddle-signature"], body, Secret(secret))
else:
    import standardwebhooks

    time = datetime.fromtimestamp(int(timestamp), UTC)
    signature = standardwebhooks.Webhook(secret).sign("msg_1", time, body)
    headers = {
        "webhook-id": "msg_1",
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1a,AAAA v1,AAAA {signature}",
    }
print(json.dumps(headers))
