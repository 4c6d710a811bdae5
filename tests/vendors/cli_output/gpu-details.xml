<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
	<cuda_version>12.2</cuda_version>
	<attached_gpus>1</attached_gpus>
	<gpu id="00000000:17:00.0">
		<product_name>NVIDIA A30</product_name>
		<product_brand>NVIDIA</product_brand>
		<product_architecture>Ampere</product_architecture>
		<mig_devices>
			<mig_device>
				<index>0</index>
				<gpu_instance_id>1</gpu_instance_id>
				<compute_instance_id>0</compute_instance_id>
				<fb_memory_usage>
					<total>12032 MiB</total>
					<used>25 MiB</used>
				</fb_memory_usage>
				<bar1_memory_usage>
					<total>16383 MiB</total>
				</bar1_memory_usage>
			</mig_device>
		</mig_devices>
		<uuid>GPU-0b1c2d3e-1111-2222-3333-444455556666</uuid>
		<minor_number>3</minor_number>
		<fb_memory_usage>
			<total>24576 MiB</total>
		</fb_memory_usage>
	</gpu>
</nvidia_smi_log>
