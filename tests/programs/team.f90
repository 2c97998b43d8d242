! As team.c.
program team
  use, intrinsic :: iso_c_binding, only: dp => c_double
  use surestep
  implicit none
  type(surestep_server) :: server
  real(dp) :: seen(2, 3), actions(1, 3)
  logical :: masks(3, 3)
  integer :: crew, step, i

  seen = reshape([0.5_dp, -2.0_dp, 1.5_dp, -3.0_dp, 2.5_dp, -4.0_dp], [2, 3])
  masks = reshape([(mod(i, 4) == 0, i = 0, 8)], [3, 3])
  call server%connect()
  crew = server%declare('{"box": 2}', '{"discrete": 3}', name="crew   ")
  do step = 1, 2
    call server%act_all(crew, [0, 1, 2], seen, [0.25_dp, 0.5_dp, 1.0_dp], actions, masks)
    if (server%running() .and. any(nint(actions(1, :)) /= [0, 1, 2])) stop 3
  end do
  call server%report(crew, "fuel", 0.125_dp)
  call server%end_episode(crew, seen(:, 1), 1.0_dp, .false.)
  call server%end_episode(crew, seen(:, 1), 1.75_dp, .true., agent=1)
  call server%act(crew, seen(:, 1), 0.0_dp, actions(:, 1), agent=2, mask=masks(:, 3))
  call server%leave(crew, agent=2)
  call server%disconnect()
end program
