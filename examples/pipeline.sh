#!/bin/sh
# The same stream from the shell: one JSON object a line, each written as it happens.
agentstream -p "In one sentence, what is this project?" --output-format stream-json |
    jq -c 'select(.type == "result") | {result, cost: .total_cost_usd}'
