#!/bin/sh
# A new installation is left stopped, for its administrator to configure and enable.
set -e
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart yagpcc.service
fi
