# Installs the slurmkit command, and the site's filters and plugin, on machines that have only Slurm. In a clone:
#   packaging/build --config site.toml --output dist/site
#   ansible-playbook -i INVENTORY examples/ansible.yml -e slurmkit_packages=$PWD/dist/site
# It reports a change only when there was one, and honours --check. It never edits slurm.conf. See docs/packages.md.
- name: Install slurmkit, and the site's policy and plugin
  hosts: slurm
  become: true
  vars:
    is_debian: "{{ ansible_facts.os_family == 'Debian' }}"
    patterns:
      command: "{{ 'slurmkit_*.deb' if is_debian else 'slurmkit-[0-9]*.rpm' }}"
      site: "slurmkit-site-*.{{ 'deb' if is_debian else 'rpm' }}"
    # A machine with slurmkit_parts: [site] in the inventory gets no command.
    parts: "{{ slurmkit_parts | default(['command', 'site']) }}"
    cache: /var/cache/slurmkit
  tasks:
    - name: Require one package of each kind
      ansible.builtin.assert:
        that: query('fileglob', slurmkit_packages ~ '/' ~ patterns[item]) | length == 1
        fail_msg: "{{ slurmkit_packages }} must have exactly one {{ patterns[item] }}"
        quiet: true
      loop: "{{ parts }}"

    - name: Make a place for the packages
      ansible.builtin.file:
        path: "{{ cache }}"
        state: directory
        mode: "0755"

    - name: Copy the packages
      ansible.builtin.copy:
        src: "{{ query('fileglob', slurmkit_packages ~ '/' ~ patterns[item]) | first }}"
        dest: "{{ cache }}/{{ item }}.{{ 'deb' if is_debian else 'rpm' }}"
        mode: "0644"
      loop: "{{ parts }}"
      register: copies

    # With --check, a new package has not arrived, and the copy has reported the change.
    - name: Install the .debs
      ansible.builtin.apt:
        deb: "{{ cache }}/{{ item }}.deb"
        allow_downgrade: true
      loop: "{{ parts }}"
      when: is_debian and not (ansible_check_mode and copies.changed)

    - name: Install the .rpms
      ansible.builtin.dnf:
        name: "{{ cache }}/{{ item }}.rpm"
        allow_downgrade: true
        disable_gpg_check: true # packaging/build does not sign them
      loop: "{{ parts }}"
      when: not is_debian and not (ansible_check_mode and copies.changed)
