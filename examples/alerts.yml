# Prometheus alert rules. docs/operations.md says what to do about each.
groups:
  - name: ackgate
    rules:
      - alert: AckgateCannotAccept
        expr: ackgate_database_up == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} cannot write to Postgres, so senders get 503" }

      - alert: AckgateBacklogIsOld
        expr: max by (job) (ackgate_oldest_pending_seconds) > 120
        for: 3m
        labels: { severity: page }
        annotations: { summary: "Messages have waited {{ $value | humanizeDuration }} to be published" }

      - alert: AckgateCannotPublish
        expr: ackgate_broker_up == 0 or ackgate_broker_alarm == 1
        for: 2m
        labels: { severity: ticket }
        annotations: { summary: "The broker is down or in alarm for {{ $labels.instance }}" }

      - alert: AckgateMessagesGoNowhere
        expr: max by (job, status) (ackgate_unsent_messages{status=~"unroutable|failed"}) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $value }} messages are {{ $labels.status }}" }

      - alert: AckgateDeadLetters
        expr: max by (job, subscription) (ackgate_dead_letters) > 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.subscription }} has {{ $value }} dead letters" }

      - alert: AckgateSubscriptionIsUnwell
        expr: min by (job, subscription) (ackgate_subscription_ok) == 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.subscription }} is paused or misconfigured" }

      - alert: AckgateJobFails
        expr: ackgate_job_ok == 0
        for: 5m
        labels: { severity: ticket }
        annotations: { summary: "The job {{ $labels.exported_job }} fails on {{ $labels.instance }}; /stats says why" }
