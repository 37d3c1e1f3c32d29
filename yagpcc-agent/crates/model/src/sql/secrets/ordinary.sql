select key, value from t where key = 'a' order by key
select password, 'x', token "Token" from t
select password_changed_at from u where password_changed_at > '2024-01-01' and token_type = 'bearer'
select * from u where token_id = 123456 and secret_name = 'a' and has_password = 'y' and token_expires_at = '2030-01-01'
select * from u where token = $1 and password = other.password and pass = 1 and name = 'a'
select * from credentials c join tokens t on t.id = c.id where c.kind in ('password', 'token', 'sso')
select * from t where kind = any (array['password', 'token']) and bypass = 'y' and compass = 'N' and author = 'Le Guin'
select * from f where date_key = 20240101 and account_key in (100234, 100235) and secretary = 'Ann'
select case when kind = 'password' then 'a' else 'b' end from t
select 'forgot my password again', 'the user changed the password', 'Basic plan', 'a@b.org', 'ASIA'
select '{"key": "a", "value": 1, "token_type": "bearer"}'::jsonb, jsonb_build_object('key', 'a')
select 'http://example.org:8080/a?page=2&sort=key', 'postgres://bob@h/db', '12:30:00', sign(-12345)
select md5('a'), digest('a', 'sha256'), gen_salt('bf'), encode(a, 'hex')
select replace(a, '\', '/') from t where b like '%\_%' escape '\' and token = $1 and c = 'x'
insert into u (name, password) values ('a', $1)
insert into tokens (id, word) values (10001, 'the')
update u set password = new_password, name = 'a' where id = 12345
update pgbench_accounts set abalance = abalance + -4711 where aid = 271828
create table credentials (id int primary key, password varchar(1024) not null, note text default 'a')
create table u (token text check (length(token) = 36), kind text default 'a') distributed by (token)
select * from u where coalesce(password, name) is null and kind = 'a' and left(token, 4) = prefix
select * from u where concat_ws(',', name, token, kind) = other and note > 'a' and length(password) < 8
select 'a', password, 'b' from u where token is not null and kind not in ('a', 'b') order by token collate "C"
select 'a' from tokens where kind = 'a'
create index on u (api_key) where state = 'live'
alter role r password null valid until '2030-01-01'
alter role token connection limit 5
alter role r deny between day 'Monday' time '01:00' and day 'Friday'
alter role r createexttable (type = 'readable') resource queue q
alter role r set search_path to 'a'
set password_encryption = 'scram-sha-256'
set session authorization 'bob'
set search_path to secret, public
set application_name = 'token-service'
select set_config('search_path', 'a', false)
alter user mapping for u server s options (drop password, add password_required 'false', user 'u')
create external table x (a int) location ('gpfdist://etl:8081/*.csv') format 'csv' (delimiter ',' escape '\' null '') log errors segment reject limit 10 rows
create external table x (a int) location ('pxf://t?PROFILE=jdbc&SERVER=a&PARTITION_BY=id:int') format 'custom' (formatter='pxfwritable_import')
create external table x (a int) location ('s3://h/b/p config=/home/gpadmin/s3.conf section=a') format 'csv'
copy t from program 'curl -sS -H "Accept: text/csv" https://example.org/a.csv | sort' csv header
copy t to program 'gzip > /tmp/a.gz'
do $$ begin execute 'delete from f where date_key=' || d || ' and key = ''a'''; raise notice 'done %', d; end $$
do $$ begin execute 'DELETE FROM F WHERE DATE_KEY=' || d; execute format('select token from %I', t); end $$
create function f(password text, n int default 10000) returns text as $$ select crypt(password, gen_salt('bf')) $$ language sql
exists (select 1 from u where token = p_token)
v_token := (select token from u where id = p_id)
select 1 a, 'b' c, interval '1' day from t where d < date '2024-01-01' limit 5 offset 10
select 1 ---------------------- the primary key: id ----------------------
select 1 /* checks the user's password */

# In the manner of TPC-H
select l_orderkey, sum(l_extendedprice * (1 - l_discount)) as revenue from customer, orders, lineitem where c_mktsegment = 'BUILDING' and c_custkey = o_custkey and l_orderkey = o_orderkey and o_orderdate < date '1995-03-15' group by l_orderkey order by revenue desc limit 10
select n_name from nation join region on n_regionkey = r_regionkey where r_name = 'ASIA' and n_comment not like '%special%requests%' and n_nationkey = 1234
select substring(c_phone from 1 for 2) from customer where substring(c_phone from 1 for 2) in ('13', '31') and c_acctbal > 0.00
