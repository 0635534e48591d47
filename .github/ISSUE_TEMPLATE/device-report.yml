name: Device report
description: Tell us how `vkdelegate check` went on your GPU. A report that passes helps too.
title: "Device report: "
labels: [device]
body:
  - type: textarea
    id: report
    attributes:
      label: Report
      description: >
        The output of `vkdelegate check --json`. It names your system, GPU and driver, and holds
        nothing of your models or files. If the command crashed or hung, say which family does that
        under `--only`, and paste the output of `vkdelegate devices --json` instead.
      render: json
    validations:
      required: true
  - type: textarea
    id: remedy
    attributes:
      label: If something failed, does the setting that it named avoid that?
  - type: textarea
    id: target
    attributes:
      label: Tuned target
      description: If you ran `vkdelegate tune`, the output of `vkdelegate tune --show --json`.
      render: json
