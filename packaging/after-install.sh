#!/bin/sh
# A new installation is left stopped, for its administrator to configure and enable.
set -e
if [ -d /run/systemd/system ]; then
    # A masked unit, or one that will not start, must not leave the package half installed.
    systemctl daemon-reload || true
    systemctl try-restart yagpcc.service || true
fi
