-- Version 2: plans, and the processes' times.

alter table statements add column process_time_ns bigint default 0;
alter table statements add column cpu_wait_ns bigint default 0;
alter table statements add column disk_wait_ns bigint default 0;
alter table statements add column lock_wait_ns bigint default 0;
alter table statements add column interconnect_wait_ns bigint default 0;
alter table statements add column client_wait_ns bigint default 0;
alter table statements add column plan_id bigint;
alter table statements add column plan_text_id bigint;
alter table statements add column analysis_id bigint;
alter table slices add column process_time_ns bigint default 0;
alter table slices add column cpu_wait_ns bigint default 0;
alter table slices add column disk_wait_ns bigint default 0;
alter table slices add column lock_wait_ns bigint default 0;
alter table slices add column interconnect_wait_ns bigint default 0;
alter table slices add column client_wait_ns bigint default 0;
alter table sessions add column process_time_ns bigint default 0;
alter table sessions add column cpu_wait_ns bigint default 0;
alter table sessions add column disk_wait_ns bigint default 0;
alter table sessions add column lock_wait_ns bigint default 0;
alter table sessions add column interconnect_wait_ns bigint default 0;
alter table sessions add column client_wait_ns bigint default 0;
