# shellcheck shell=bash
# Slurm's accounting, and its database.

configure_slurmdbd() {
  install -d -o mysql /run/mysqld /var/lib/mysql
  quietly mariadb-install-db --user=mysql --skip-test-db --innodb-log-file-size=8M
  cat >/lab/mariadb.sql <<SQL
create user if not exists slurm@'127.0.0.1' identified by 'lab';
grant all on *.* to slurm@'127.0.0.1';
SQL
  install -m 600 /dev/stdin /etc/slurm/slurmdbd.conf <<CONF
DbdHost=head
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=slurm
StoragePass=lab
CONF
}

# With snapshot isolation, the default from MariaDB 11.6, two sacctmgr at once can fail with error 1020.
run_mariadb() {
  exec mariadbd --user=mysql --init-file=/lab/mariadb.sql --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=8M \
    --loose-innodb-snapshot-isolation=0
}
ready_mariadb() { mariadb -e 'select 1'; }
stop_mariadb() { terminate "$1"; }

run_slurmdbd() { exec slurmdbd -D; }
ready_slurmdbd() { listening 6819 && sacctmgr list cluster; }
stop_slurmdbd() { terminate "$1"; }

# An administrator may act on anyone's jobs, so the injector's own user is not one.
add_slurm_accounts() {
  local IFS=,
  quietly sacctmgr -i add cluster lab
  quietly sacctmgr -i add account lab
  quietly sacctmgr -i add user "${USERS[*]}" Account=lab
  quietly sacctmgr -i modify user k8sadmin set AdminLevel=Administrator
}
