# Installs the policy and the plugin on every machine. It reports a change only when there was one, and honours --check.
- name: Install slurmkit's policy and plugin
  hosts: slurm
  become: true
  tasks:
    - name: Copy the settings, and the Lua rules that they name
      ansible.builtin.copy:
        src: policies/
        dest: /etc/slurmkit/
        mode: "0644"

    - name: Test and install them
      ansible.builtin.command:
        argv: "{{ ['slurmkit', item, 'install', '--json', '--config', '/etc/slurmkit/gpu_centre.toml']
          + (['--dry-run'] if ansible_check_mode else []) }}"
      loop: [policy, spank]
      check_mode: false
      register: result
      changed_when: result.rc == 0 and (result.stdout | from_json).changed
