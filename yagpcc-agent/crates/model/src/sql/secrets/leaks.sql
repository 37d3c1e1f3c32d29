# Locations and URLs
create external table x (a int) location ('pxf://t?PROFILE=jdbc&USER=u&PASS=canary') format 'text'
create external table y (a int) location ('pxf://b/f?PROFILE=s3:text&secretkey=canary') format 'text'
create external table y (a int) location ('gpfdist://h/a', 'pxf://b/f?accesskey=canary') format 'text'
create external table y (a int) location ('pxf://b?fs.azure.account.key.a.blob.core.windows.net=canary') format 'text'
create external table y (a int) location ('s3://h/b accessid=canary secret=canary') format 'csv'
create external table y (a int) location ('s3://h/b config=canary') format 'csv'
create external table y (a int) location ('oss://h/b id=a key=canary') format 'csv'
create external table y (a int) location ('pxf://t?DB_URL=jdbc%3Amysql%3A%2F%2Fh%3Fpassword%3Dcanary') format 'text'
select get('https://a.blob.core.windows.net/c?sv=2022&sig=canary&se=1')
select get('https://b.s3.amazonaws.com/k?X-Amz-Signature=canary')
select get('https://h/a?key=canary')
select get('https://h/a?%70%61%73%73=canary')
select get('https://h/a?next=https%253A%252F%252Fh%253Ftoken%253Dcanary')
select get('https://canary@github.com/a/b')
select get('ftp://u:can/ary-canary@h/a')
select get('redis://:canary@h')
select get('https://hooks.slack.com/services/T0/B0/canary')
select get('jdbc:sqlserver://h;user=u;Password={canary}')
select get('jdbc:oracle:thin:u/canary@//h:1521/s')
select get('u:canary@tcp(h:3306)/db') /*later*/

# Connection strings
select dblink_connect('c', 'host=h password = canary')
select dblink_connect($$host=h password=canary$$)
select dblink_connect(E'host=h\npass=canary')
select dblink_connect(U&'host=h p\0061ssword=canary')
select dblink_connect(E'host=h \x70wd=canary')
select dblink_connect('host=h pas'↵'sword=x'↵'canary')
select dblink_connect('host=' || h || ' password=' || quote_literal('canary'))
select dblink_connect('postgres://' || u || ':' || 'canary' || '@h') /*later*/
select dblink_connect(concat('postgres://u:', 'canary', '@h')) /*later*/
select dblink_connect(format('host=%s password=%s', 'h', 'canary'))
select dblink_connect('host=h password=it\'s canary')
select open('DSN=a;UID=u;PWD=canary')
select open('AccountName=a;AccountKey=canary==')
select open('Endpoint=sb://h/;SharedAccessKey=canary')
select open('BlobEndpoint=a;SharedAccessSignature=canary')
create subscription s connection 'host=h sslpassword=canary' publication p
copy t from 's3://b' credentials 'canary'

# Options and roles
create user mapping for public server s options (secret_access_key 'canary', pass 'canary')
alter user mapping for u server s options (set passwd 'canary', add "Pwd" E'canary')
create server s foreign data wrapper w options (access_key_id 'canary', session_token $$canary$$)
create server s foreign data wrapper w options (key 'canary', sas 'canary', auth 'canary')
create server s foreign data wrapper w options (private_key_passphrase U&'canary', credentials_json 'canary')
create server s foreign data wrapper w options (apikey "canary", secret canary)
create foreign table f (a int) server s options (program 'get --key canary')
create external table x (a int) location ('a://b') format 'custom' (formatter = 'f', secret = 'canary')
alter role r password canary!23
alter role r pasword 'canary'
create user u with 'canary' valid until '2030-01-01'
create user u identified by canary
create role r password 'dogs\' canary' login

# Settings
set app.api_key = 'canary'
set local s3.secret_access_key to canary
set session app.encryption.key = "canary"
alter system set ssl_passphrase_command = 'echo canary'
alter system set primary_conninfo = 'host=h password=canary'
alter system set archive_command = 'WALG_LIBSODIUM_KEY=canary wal-g wal-push %p'
alter role r in database d set pgrst.jwt_secret to 'canary'
alter database d set "app.jwt" = 'canary'
create function f() returns int set app.token = 'canary' as 'select 1' language sql
select set_config('app.key', 'canary', false)
select set_config('app.db_pass'::text, 'x' || 'canary', false)
select 1 where current_setting('app.secret') = 'canary'

# Columns and variables
select * from u where u.pwd = 'canary'
select * from u where lower(api_token::text) in ('a', 'canary')
select * from u where "apiKey" is not distinct from 'canary'
select * from u where 'canary' = u.password /*later*/
select * from u where 'canary' <> u.password /*later*/
select * from u where 'canary' like password /*later*/
select * from u where 'canary' is distinct from password /*later*/
select * from u where 'canary' = lower(btrim(u.password)) /*later*/
select * from u where ('canary'::text = (u.password)::text) /*later*/
select * from u where 'canary' in (old_password, password) /*later*/
select * from u where password not like 'canary%'
select * from u where password not in ('a', 'canary')
select * from u where password similar to 'canary%'
select * from u where password >= 'canary'
select * from u where password collate "C" = 'canary'
select * from u where coalesce(password, '') <> 'canary'
select * from u where (COALESCE((u.password)::text, ''::text) <> 'canary'::text)
select * from u where lower(substr(trim(both from api_key), 1, 8)) = 'canary'
select * from u where encode(digest(password, 'sha1'), 'hex') = 'canary'
select * from u where cast(password as varchar(9)) = 'canary'
select * from u where coalesce(doc->>'password', '') = 'canary'
select * from u where nullif(password, 'canary') is null
select * from u where starts_with(password, 'canary')
select 'canary'::text as client_secret /*later*/
select * from u where doc->>'access_token' = 'canary'
update u set name = 'a', password_hash = case when b then 'canary' else md5('canary') end
update u set (name, passwd) = ('a', 'canary')
insert into s.u (name, "password") values ('a', 'canary'), ('b', 'canary')
insert into u (dbpass, name) select 'canary', 'a' union all select 'canary', 'b'
merge into u using v on true when not matched then insert (token) values ('canary')
alter table u alter column secret set default 'canary'
do $$ declare v_pwd constant varchar(20) not null := 'canary'; begin null; end $$
do $$ begin execute 'alter role r password ' || quote_literal('canary'); end $$
do $$ begin execute 'select crypt($1, s)' using 'canary'; end $$
do $$ begin execute format($f$select pgp_sym_decrypt(a, %L)$f$, 'canary'); end $$
do $$ begin raise notice 'password=%', 'canary'; end $$
create function f() returns int as $$ return connect(passwd = "canary") # it's fine $$ language plpython3u
create function f() returns int as $$ h = {'X-Api-Key': 'canary'} $$ language plpython3u

# JSON, XML and keys
select '{"user": "u", "password": "canary"}'::jsonb
select $${"a": {"clientSecret":"canary"}}$$::jsonb
select '{"body": "{\"private_key\": \"canary\"}"}'
select '{"p\u0061ss": "canary"}'
select '[{"name": "Authorization", "value": "canary"}]'
select '"token"=>"canary"'::hstore
select '<password>canary</password>'
select '<name>fs.s3a.secret.key</name><value>canary</value>'
select jsonb_build_object('user', 'u', 'password', 'canary')
select jsonb_set(doc, '{db,password}', '"canary"')
select json_object('token': 'canary')
select '-----BEGIN RSA PRIVATE KEY-----↵canary'
select f('Bearer ' || 'canary')
select f('eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOjF9.canary')
select f('SCRAM-SHA-256$4096:canary')

# Commands
copy t to program 'sleep .2; AWS_SECRET_ACCESS_KEY=canary cat >/dev/null'
copy t to program $$set -e; export PGPASSWORD='canary'; cat$$
copy t from program 'MYSQL_PWD=canary dump'
copy t from program 'STORAGE_KEY=canary get'
copy t from program 'curl -H "Authorization: Basic canary" h'
copy t from program 'curl h --header ''X-Tenant-Code: canary'''
copy t from program 'curl -sSu u:canary h'
copy t from program 'curl --user u:canary h'
copy t from program 'curl --cookie a=canary h'
copy t from program 'curl -d client_secret=canary h'
copy t from program 'wget --http-password=canary h'
copy t from program 'tool --password canary'
copy t from program 'sshpass -p canary ssh h cat a'
copy t from program 'mysql -h h -u u -pcanary -e "select 1"'
copy t from program 'sqlcmd -S h -U u -P canary'
copy t from program 'sqlplus -s u/canary@h'
copy t from program 'redis-cli -a canary get a'
copy t from program 'openssl enc -d -aes256 -pass pass:canary'
copy t from program 'openssl enc -d -aes256 -k canary -in a'
copy t from program 'aws configure set aws_secret_access_key canary'
copy t from program 'echo canary | kinit u' /*later*/
copy t from program 'get u:canary@h' /*later*/
create external web table w (a text) execute 'API_KEY=canary get' on all format 'text'
create external web table w (a text) execute E'get \\\n  --access-key canary' on master format 'text'
PGPASSWORD=canary psql -h h
psql postgres://u:canary@h/db

# Functions
select pg_sleep(.2), pgp_sym_encrypt('x', 'canary'), crypt('canary', gen_salt('bf'))
select public.pgp_sym_decrypt(decode(a, 'hex'), ('x' || 'canary')::text, 'b') from t
select "pgp_sym_encrypt_bytea" /* c */ (f(a, b), cast(E'canary' as text))
select pgp_pub_decrypt(a, dearmor('canary'), 'canary')
select encrypt(array[a, b]::text::bytea, convert_to($k$canary$k$, 'utf8'), 'aes')
select decrypt_iv(a, 'canary', 'canary', 'aes'), hmac(a, 'canary', 'sha256')
select aws_commons.create_aws_credentials('canary', 'canary', '')
select aws_s3.table_import_from_s3('t', '', '(format csv)', 'b', 'f', 'r', 'canary', 'canary')
select aws_s3.table_import_from_s3(table_name := 't', secret_key := 'canary')
select azure_storage.account_add('a', 'canary')
select azure_ai.set_setting('azure_openai.subscription_key', 'canary')
select vault.create_secret('canary')
select http_header('Authorization', 'canary')
select http_set_curlopt('CURLOPT_USERPWD', 'u:canary')
select sign('{}', 'canary')
select load(url => 'a', auth => 'canary')
call set_password('bob', 'canary')

# Comments
select 1 -- pwd: canary
select 1 /* was https://u:canary@h */

# The name comes after the value
do $$ declare v_password text; begin select 'canary' /*later*/ into v_password; end $$
update settings set value = 'canary' /*later*/ where name = 'smtp_password'
