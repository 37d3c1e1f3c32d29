#!/bin/sh
# dpkg says "remove" and rpm "0", unless it is an upgrade. History stays in /var/lib/yagpcc.
set -e
if { [ "$1" = remove ] || [ "$1" = 0 ]; } && [ -d /run/systemd/system ]; then
    systemctl stop yagpcc.service || true
    systemctl disable yagpcc.service || true
fi
