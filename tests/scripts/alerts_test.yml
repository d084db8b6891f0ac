# For `promtool test rules`: the troubles in which the gateway's other metrics say nothing.
rule_files: [../../examples/alerts.yml]
tests:
  - name: every gateway of one deployment goes down
    interval: 1m
    input_series:
      - { series: 'ackgate_database_up{job="shop", instance="a"}', values: 1x10 }
      - { series: 'ackgate_database_up{job="depot", instance="b"}', values: 1x60 }
      - { series: 'ackgate_database_up{job="depot", instance="c"}', values: 1x5 }
    alert_rule_test:
      - { eval_time: 9m, alertname: AckgateIsDown, exp_alerts: [] }
      - eval_time: 30m
        alertname: AckgateIsDown
        exp_alerts:
          - exp_labels: { job: shop, severity: page }
            exp_annotations: { summary: No gateway answers Prometheus }

  - name: no gateway has ever answered
    alert_rule_test:
      - eval_time: 5m
        alertname: AckgateIsDown
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: No gateway answers Prometheus }

  - name: one webhook is refused all day, and another once
    interval: 1m
    input_series:
      - { series: 'ackgate_webhooks_refused_total{webhook="a", code="bad_signature"}', values: 1+1x300 }
      - { series: 'ackgate_webhooks_refused_total{webhook="b", code="too_large"}', values: 1x300 }
    alert_rule_test:
      - eval_time: 30m
        alertname: AckgateWebhooksAreRefused
        exp_alerts:
          - &all-day
            exp_labels: { webhook: a, code: bad_signature, severity: ticket }
            exp_annotations: { summary: The webhook a refuses requests with bad_signature }
          - exp_labels: { webhook: b, code: too_large, severity: ticket }
            exp_annotations: { summary: The webhook b refuses requests with too_large }
      - { eval_time: 4h, alertname: AckgateWebhooksAreRefused, exp_alerts: [*all-day] }

  - name: one consumer fails for a minute, and another for good
    interval: 1m
    input_series:
      - { series: 'ackgate_subscription_failing{subscription="a"}', values: 0x5 1 0x20 }
      - { series: 'ackgate_subscription_failing{subscription="b"}', values: 1x30 }
      - { series: 'ackgate_subscription_ok{subscription="b"}', values: 0x30 }
    alert_rule_test:
      - { eval_time: 20m, alertname: AckgateSubscriptionIsUnwell, exp_alerts: [] }
      - eval_time: 6m
        alertname: AckgateConsumerIsFailing
        exp_alerts:
          - exp_labels: { subscription: b, severity: page }
            exp_annotations: { summary: The consumer of b fails on every message; /stats has the error }
