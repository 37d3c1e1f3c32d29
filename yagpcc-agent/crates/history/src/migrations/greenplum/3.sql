-- Version 3: tiers, and the records that the database refused.
-- `mask_texts` in postgres/masking.rs follows it in the same transaction.

create table rejected (
    rejected_at timestamptz,
    table_name text,
    tmid bigint,
    ssid bigint,
    ccnt bigint,
    reason text,
    content text
) distributed randomly;

create table thinned (complete_since timestamptz) distributed randomly;
insert into thinned values ('epoch');
alter table texts add column tier bigint not null default 2;
