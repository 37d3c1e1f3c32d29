# Each key but those of rules is a flag of `yagpcc serve`, with _ for -; `man yagpcc` has them all.
# The values shown are the defaults, unless they are called examples. After a change:
#   sudo yagpcc doctor --config /etc/yagpcc/yagpcc.yaml && sudo systemctl restart yagpcc

# Whose servers are watched, by name or uid. A server in a container often has uid 999.
# Name only accounts that you trust: the agent believes their servers.
server_user: [postgres, gpadmin]

# An example: only these servers, whoever owns them.
#data_dir: [/var/lib/postgresql/15/main]

# An example: a role with pg_monitor and pg_signal_backend, with its password in /root/.pgpass.
# Without it, the agent connects to each server's socket as the server's owner.
#dsn: postgres://yagpcc@localhost:5432/postgres

# auto, detail, lean, sampled or procfs. auto gives the most detail that fits the budget, a share of the host's CPU.
#collector: auto
#overhead_budget: 1%

# Statements that succeed faster are folded into a bucket for each minute and shape.
#min_precise_duration: 100ms

# Serve and store statements without their constants.
#redact_constants: false

# The gRPC API, and the web console with /metrics. Any address but loopback needs TLS.
#listen: 127.0.0.1:1432
#http: 127.0.0.1:1433
# Examples:
#tls_cert: /etc/yagpcc/agent.crt
#tls_key: /etc/yagpcc/agent.key

# History goes to /var/lib/yagpcc/history.db. An example of another place; `off` stores nothing.
#history: postgres://yagpcc@warehouse/monitoring
#history_retention: 30d
#history_max_size: 1GiB

# An example of a rule, and of where its hits are posted. `systemctl reload yagpcc` loads these two with no restart.
#webhook: https://alerts.example/hook
#rules:
#  - name: runaway-spill
#    except: {user: [gpadmin]}
#    when: {spill: 50GiB, time: 10min}
#    action: cancel
#    dry_run: true

# On Greenplum, `yagpcc cluster init` writes a yagpcc.env for each role, which beats this file.

#log_level: info
