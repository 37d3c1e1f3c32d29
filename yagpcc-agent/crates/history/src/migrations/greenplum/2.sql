-- Version 2: plans, and the processes' times.

alter table statements
    add column process_time_ns bigint default 0,
    add column cpu_wait_ns bigint default 0,
    add column disk_wait_ns bigint default 0,
    add column lock_wait_ns bigint default 0,
    add column interconnect_wait_ns bigint default 0,
    add column client_wait_ns bigint default 0,
    add column plan_id bigint,
    add column plan_text_id bigint,
    add column analysis_id bigint;

alter table slices
    add column process_time_ns bigint default 0,
    add column cpu_wait_ns bigint default 0,
    add column disk_wait_ns bigint default 0,
    add column lock_wait_ns bigint default 0,
    add column interconnect_wait_ns bigint default 0,
    add column client_wait_ns bigint default 0;

alter table sessions
    add column process_time_ns bigint default 0,
    add column cpu_wait_ns bigint default 0,
    add column disk_wait_ns bigint default 0,
    add column lock_wait_ns bigint default 0,
    add column interconnect_wait_ns bigint default 0,
    add column client_wait_ns bigint default 0;
